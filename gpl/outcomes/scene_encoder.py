"""The weights that computed an outcome file's scene features.

Each fit has its own scene features. A file stores the weights of its first run, so that a run to which it is migrated
computes features that are comparable with the stored ones.
"""

from typing import NamedTuple

from gpl.outcomes.database import OutcomeDatabase


class SceneEncoder(NamedTuple):
    """The row of the table `scene_encoder`.

    Attributes:
        run_id: The run that the weights are from.
        signature: Text that is equal for runs whose backbone features and plans have the same meaning.
        weights: The state of that run's `FeatureExtractor`, as safetensors.
    """

    run_id: str
    signature: str
    weights: bytes


def read_scene_encoder(store: OutcomeDatabase) -> SceneEncoder | None:
    """Return the file's encoder, or None if it has none."""
    with store.transaction(writing=False) as db:
        row = db.execute("SELECT run, signature, weights FROM scene_encoder").fetchone()
    return None if row is None else SceneEncoder(*row)


def read_inherited_weights(store: OutcomeDatabase) -> bytes | None:
    """Return the weights of the file's encoder, unless they are those of the run that the file belongs to."""
    query = "SELECT weights FROM scene_encoder WHERE run != (SELECT id FROM run)"
    with store.transaction(writing=False) as db:
        row = db.execute(query).fetchone()
    return None if row is None else row[0]


def write_scene_encoder(store: OutcomeDatabase, encoder: SceneEncoder) -> None:
    """Store `encoder`, unless the file has one."""
    with store.transaction() as db:
        db.execute("INSERT INTO scene_encoder SELECT ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM scene_encoder)", encoder)
