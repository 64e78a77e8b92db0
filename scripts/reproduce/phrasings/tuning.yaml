# Model-written requests that the matcher was tuned on, in the format of test.yaml. The unit tests run them too.
- task: put the bowl on the plate
  modes: {left: "", right: ""}
  phrasings:
    the bowl on the left: [left]
    Use the RIGHT bowl, thanks: [right]
    could you grab the left-hand one: [left]
    no, the right one: [right]
    don’t touch the left bowl: [right]
    rightmost bowl: [right]
    take the left one right now: [left]
    the left one rather than the right: [left]
    not the right one, the left: [left]
    any bowl but the right one: [left]
    either the left one or the right one: [left, right]
    never go left: [right]
    let's do left: [left]
    the one that's on your right: [right]
    "!the left one": [right]
    pick the left bowl up: [left]
  unmatchable:
    - the left one is broken
    - leave the left one alone
    - leave the left one
    - no the left one
    - why not left
    - don't avoid the left
    - the left one, no
    - the light one
    - the bright one
    - left of the right bowl
    - the bowl
    - switch from left to right
    - stop at the left
    - opposite of left
    - the left one isn't the one
- task: open the cabinet
  modes: {pull: "", slide: "", push: ""}
  phrasings:
    pull it open: [pull]
    by sliding: [slide]
    give it a tug: [pull]
    stop pushing: [pull, slide]
    don't push or pull: [slide]
    neither pull nor slide it: [push]
    open it by pushing the cabinet: [push]
  unmatchable: [shove it, avoid pull and push, "don't pull, push or slide", kick it]
- task: pick up the mug
  modes:
    mode-1: by the handle
    mode-2: pinch the rim from above, without touching the handle
    mode-3: wrap the fingers around the body of the mug
  phrasings:
    use the handle: [mode-1]
    grab the cup by its handle: [mode-1]
    from above: [mode-2]
    hold it at the edge: [mode-2]
    grab the body: [mode-3]
    wrap around it: [mode-3]
    avoid the handle: [mode-2, mode-3]
    mode three: [mode-3]
    Mode 1.: [mode-1]
    number 2: [mode-2]
    the hnadle: [mode-1]
  unmatchable: [the mug, pick up the mug, grab it, from below, mode 4]
- task: sort the parts
  modes:
    small-red: ""
    large-red: ""
    small-blue: ""
    blue: the big blue gear
  phrasings:
    the little red part: [small-red]
    huge and red: [large-red]
    the blue one: [blue]
    the red one that is small: [small-red]
    the gear: [blue]
    any red part: [small-red, large-red]
    nothing red: [small-blue, blue]
    a red one, but not the small one: [large-red]
    the smaller blue one: [small-blue]
  unmatchable: [the red one, the small one, the small green one]
- task: stack the blocks
  modes: {a-then-b: "", b-then-a: "", wood-metal-glass: "", glass-metal-wood: "", metal-wood-glass: ""}
  phrasings:
    do a then b: [a-then-b]
    b then a please: [b-then-a]
    wood, metal, and last glass: [wood-metal-glass]
    glass first, then metal, then wood: [glass-metal-wood]
  unmatchable: ["wood and metal, but glass first", "wood last, metal and glass", wood after metal and glass]
- task: drive to the dock
  modes: {1a/2a: "", 1a/2b: "", 1b/2a: "", no-detour: "", detour: take the long way by the window}
  phrasings:
    take 2b: [1a/2b]
    go via 1a: [1a/2a, 1a/2b]
    no detour please: [no-detour]
    the long way: [detour]
    go past the window: [detour]
  unmatchable: [take 3c, the short way]
