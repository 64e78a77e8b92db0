"""Triton kernels for one decoder layer on a few dozen tokens. `triton_layer.py` launches them.

At this size a layer is bound by memory latency, so each kernel fuses every elementwise operation around its product.
With `IS_HOPPER`, a kernel is launched while its predecessor still runs (programmatic dependent launch). Before
`_wait_for_inputs` it may read only what was complete before that predecessor began, and it may write nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MASKED_SCORE = tl.constexpr(-1e30)


@triton.jit
def _wait_for_inputs(IS_HOPPER: tl.constexpr) -> None:
    """Block until the previous kernel has ended and its writes are visible."""
    if IS_HOPPER:
        gdc_wait()


@triton.jit
def _launch_next(IS_HOPPER: tl.constexpr) -> None:
    """Let the next kernel start. Called any earlier than the main product, it competes with this one for the GPU."""
    if IS_HOPPER:
        gdc_launch_dependents()


@triton.jit
def _multiply_tile(
    inputs: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return inputs[rows, :DEPTH] @ weight[columns, :DEPTH].T in float32. Both have the row stride `STRIDE`."""
    product = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        depths = start + tl.arange(0, BLOCK_DEPTH)
        input_tile = tl.load(inputs + rows[:, None] * STRIDE + depths[None, :], rows[:, None] < row_count, 0.0)
        weight_tile = tl.load(weight + columns[None, :] * STRIDE + depths[:, None])
        product = tl.dot(input_tile, weight_tile, product)
    return product


@triton.jit
def _multiply_pairs(
    inputs: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    row_count: tl.tensor,
    PAIR_DISTANCE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the products for BLOCK_COLUMNS / 2 columns from `first_column`, and for those PAIR_DISTANCE later."""
    indices = tl.arange(0, BLOCK_COLUMNS)
    interleaved_columns = first_column + indices // 2 + indices % 2 * PAIR_DISTANCE
    product = _multiply_tile(inputs, weight, rows, interleaved_columns, row_count, WIDTH, WIDTH, BLOCK_DEPTH)
    return tl.split(tl.reshape(product, (rows.shape[0], BLOCK_COLUMNS // 2, 2)))


@triton.jit(do_not_specialize=["row_count"])
def project_rotated_heads(
    inputs: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    IS_HOPPER: tl.constexpr,
) -> None:
    """Write `heads` [row, HEAD_COUNT + 2, HEAD_SIZE]: the rotated queries, the rotated keys and the values."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    head = tl.program_id(0) * BLOCK_COLUMNS // HEAD_SIZE
    first_channel = tl.program_id(0) * (BLOCK_COLUMNS // 2) % HALF
    channels = first_channel + tl.arange(0, BLOCK_COLUMNS // 2)
    is_valid = rows[:, None] < row_count
    _wait_for_inputs(IS_HOPPER)

    is_rotated = rows[:, None] < tl.where(head <= HEAD_COUNT, row_count, 0)  # The last head holds the values.
    angle_offsets = rows[:, None] * HEAD_SIZE + HALF + channels[None, :]
    cosine = tl.load(cos + angle_offsets, is_rotated, 1.0)
    sine = tl.load(sin + angle_offsets, is_rotated, 0.0)
    first_column = head * HEAD_SIZE + first_channel
    first, second = _multiply_pairs(
        inputs, weight, rows, first_column, row_count, HALF, WIDTH, BLOCK_COLUMNS, BLOCK_DEPTH
    )
    _launch_next(IS_HOPPER)
    destination = heads + (rows[:, None] * (HEAD_COUNT + 2) + head) * HEAD_SIZE + channels[None, :]
    tl.store(destination, first * cosine - second * sine, is_valid)
    tl.store(destination + HALF, second * cosine + first * sine, is_valid)


@triton.jit(do_not_specialize=["token_count", "past_count", "mask_width"])
def attend_key_block(
    heads: tl.tensor,
    past_keys: tl.tensor,
    past_values: tl.tensor,
    mask: tl.tensor,
    block_outputs: tl.tensor,
    block_log_sums: tl.tensor,
    token_count: tl.tensor,
    past_count: tl.tensor,
    past_batch_stride: tl.tensor,
    past_token_stride: tl.tensor,
    mask_width: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    IS_HOPPER: tl.constexpr,
) -> None:
    """Attend over one block of BLOCK_COLUMNS keys, from the past or from `heads`, for BLOCK_DEPTH value channels.

    Writes `block_outputs` [batch, token * HEAD_COUNT, block, HEAD_SIZE] and the log-sum-exp of each block's scores.
    """
    ROW_STRIDE: tl.constexpr = (HEAD_COUNT + 2) * HEAD_SIZE
    SLICE_COUNT: tl.constexpr = HEAD_SIZE // BLOCK_DEPTH
    block = tl.program_id(0) // SLICE_COUNT
    block_count = tl.num_programs(0) // SLICE_COUNT
    batch = tl.program_id(2)
    query_rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    tokens = query_rows // HEAD_COUNT
    is_query = tokens < token_count
    channels = tl.arange(0, HEAD_SIZE)
    value_channels = tl.program_id(0) % SLICE_COUNT * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
    heads += batch * token_count * ROW_STRIDE

    past_block_count = tl.cdiv(past_count, BLOCK_COLUMNS)
    is_past = block < past_block_count
    key_indices = tl.where(is_past, block, block - past_block_count) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_key = key_indices < tl.where(is_past, past_count, token_count)
    mask_columns = tl.where(is_past, 0, past_count) + key_indices
    mask_offsets = (batch * token_count + tokens[:, None]) * mask_width + mask_columns[None, :]
    is_visible = tl.load(mask + mask_offsets, is_query[:, None] & is_key[None, :], 0) != 0
    if is_past:
        key_base = past_keys + batch * past_batch_stride
        value_base = past_values + batch * past_batch_stride
        key_offsets = key_indices * past_token_stride
    else:
        key_base = heads + HEAD_COUNT * HEAD_SIZE
        value_base = key_base + HEAD_SIZE
        key_offsets = key_indices * ROW_STRIDE
        _wait_for_inputs(IS_HOPPER)
    keys = tl.load(key_base + key_offsets[:, None] + channels[None, :], is_key[:, None], 0.0)
    values = tl.load(value_base + key_offsets[:, None] + value_channels[None, :], is_key[:, None], 0.0)
    _wait_for_inputs(IS_HOPPER)

    query_offsets = tokens * ROW_STRIDE + query_rows % HEAD_COUNT * HEAD_SIZE
    queries = tl.load(heads + query_offsets[:, None] + channels[None, :], is_query[:, None], 0.0)
    scores = tl.where(is_visible, tl.dot(queries, tl.trans(keys)) * HEAD_SIZE**-0.5, MASKED_SCORE)
    maximum = tl.max(scores, 1)
    exponentials = tl.exp(scores - maximum[:, None])
    total = tl.sum(exponentials, 1)
    attended = tl.dot((exponentials * (1 / total)[:, None]).to(values.dtype), values)
    _launch_next(IS_HOPPER)

    output_rows = (batch * token_count * HEAD_COUNT + query_rows) * block_count + block
    tl.store(block_outputs + output_rows[:, None] * HEAD_SIZE + value_channels[None, :], attended, is_query[:, None])
    tl.store(block_log_sums + output_rows, maximum + tl.log(total), is_query)


@triton.jit(do_not_specialize=["block_count"])
def merge_key_blocks(
    block_outputs: tl.tensor,
    block_log_sums: tl.tensor,
    attended: tl.tensor,
    block_count: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    IS_HOPPER: tl.constexpr,
) -> None:
    """Average the key blocks' outputs, each weighted by its part of the softmax's denominator."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    blocks = tl.arange(0, MAX_BLOCKS)
    channels = tl.arange(0, HEAD_SIZE)
    indices = rows[:, None] * block_count + blocks[None, :]
    is_block = blocks[None, :] < block_count
    _wait_for_inputs(IS_HOPPER)

    log_sums = tl.load(block_log_sums + indices, is_block, MASKED_SCORE)
    outputs = tl.load(block_outputs + indices[:, :, None] * HEAD_SIZE + channels, is_block[:, :, None], 0.0)
    block_weights = tl.exp(log_sums - tl.max(log_sums, 1)[:, None])
    block_weights /= tl.sum(block_weights, 1)[:, None]
    merged = tl.sum(outputs.to(tl.float32) * block_weights[:, :, None], 1)
    _launch_next(IS_HOPPER)
    tl.store(attended + rows[:, None] * HEAD_SIZE + channels[None, :], merged)


@triton.jit(do_not_specialize=["row_count"])
def project_gated_mlp(
    inputs: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    IS_HOPPER: tl.constexpr,
) -> None:
    """Write gelu(gate) * up, where `weight` holds the gate projection above the up projection."""
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first_column = tl.program_id(0) * (BLOCK_COLUMNS // 2)
    _wait_for_inputs(IS_HOPPER)

    gate, up = _multiply_pairs(
        inputs, weight, rows, first_column, row_count, HIDDEN_WIDTH, WIDTH, BLOCK_COLUMNS, BLOCK_DEPTH
    )
    _launch_next(IS_HOPPER)
    # GELU's tanh approximation, with (1 + tanh(x)) / 2 = sigmoid(2 x). The constant is 2 sqrt(2 / pi).
    activated = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    columns = first_column + tl.arange(0, BLOCK_COLUMNS // 2)
    tl.store(hidden + rows[:, None] * HIDDEN_WIDTH + columns[None, :], activated * up, rows[:, None] < row_count)


@triton.jit(do_not_specialize=["row_count"])
def project_partial_sums(
    inputs: tl.tensor,
    weight: tl.tensor,
    partial_sums: tl.tensor,
    row_count: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    IS_HOPPER: tl.constexpr,
) -> None:
    """Write `partial_sums` [row, SPLIT_COUNT, WIDTH]. Unsplit, each program would read all inputs and saturate L2."""
    DEPTH: tl.constexpr = INPUT_WIDTH // SPLIT_COUNT
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    split = tl.program_id(2)
    _wait_for_inputs(IS_HOPPER)

    start = split * DEPTH
    product = _multiply_tile(inputs + start, weight + start, rows, columns, row_count, INPUT_WIDTH, DEPTH, BLOCK_DEPTH)
    _launch_next(IS_HOPPER)
    offsets = (rows[:, None] * SPLIT_COUNT + split) * WIDTH + columns[None, :]
    tl.store(partial_sums + offsets, product, rows[:, None] < row_count)


@triton.jit(do_not_specialize=["token_count"])
def add_and_normalize(
    partial_sums: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    groups: tl.tensor,
    new_residual: tl.tensor,
    normalized: tl.tensor,
    token_count: tl.tensor,
    norm_batch_stride: tl.tensor,
    norm_group_stride: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    IS_HOPPER: tl.constexpr,
) -> None:
    """Add one row's gated branch to its residual, and apply the next RMS norm. `gate` and `shift` may be None."""
    row = tl.program_id(0)
    columns = tl.arange(0, WIDTH)
    group = tl.load(groups + row % token_count)
    norm_offsets = row // token_count * norm_batch_stride + group * norm_group_stride + columns
    features = tl.load(residual + row * WIDTH + columns)
    gain_values = tl.load(gain + norm_offsets)
    gate_values = 1.0 if gate is None else tl.load(gate + norm_offsets)
    shift_values = 0.0 if shift is None else tl.load(shift + norm_offsets)
    _wait_for_inputs(IS_HOPPER)

    branch = tl.zeros((WIDTH,), tl.float32)
    for split in tl.static_range(SPLIT_COUNT):
        branch += tl.load(partial_sums + (row * SPLIT_COUNT + split) * WIDTH + columns)
    features += gate_values * branch
    _launch_next(IS_HOPPER)
    inverse_rms = tl.rsqrt(tl.sum(features * features) / WIDTH + epsilon)
    tl.store(new_residual + row * WIDTH + columns, features)
    tl.store(normalized + row * WIDTH + columns, features * inverse_rms * gain_values + shift_values)
