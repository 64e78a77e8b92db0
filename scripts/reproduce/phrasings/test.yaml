# Model-written requests, committed before the matcher was written. Do not tune on them, and do not edit them.
# `phrasings` maps a text to the modes that it should allow. Each text in `unmatchable` should be refused.
- task: pick up a cube
  modes: {left: "", right: ""}
  phrasings:
    the left one: [left]
    grab the cube on the right: [right]
    not the left cube: [right]
    Left please: [left]
    can you get the right-hand cube?: [right]
    don't take the right one: [left]
    leftmost: [left]
    anything but the left: [right]
    pick up the rihgt cube: [right]
    I want the one on the left side: [left]
    go for the right one this time: [right]
    the left one keeps slipping, use the right: [right]
    right instead of left: [right]
  unmatchable: [the other one, pick up a cube, the middle one, the blue cube, "alright, go"]
- task: move the can to the square
  modes: {pick: "", push: ""}
  phrasings:
    push it: [push]
    pick it up: [pick]
    try pushing: [push]
    lift the can: [pick]
    just slide it over: [push]
    no pushing: [pick]
    Pick the can up and put it on the square.: [pick]
    shove it: [push]
    do it without picking it up: [push]
    grasp it: [pick]
    push, don't pick: [push]
    carry it there: [pick]
  unmatchable: [throw it, move the can, pull it, faster]
- task: pick up the block
  modes:
    mode-1: grasp it lengthwise, with the fingers on the two ends
    mode-2: grasp it crosswise, with the fingers on the long sides
  phrasings:
    lengthwise: [mode-1]
    grab it by the ends: [mode-1]
    from the sides: [mode-2]
    use the crosswise grip: [mode-2]
    mode 2: [mode-2]
    hold it by its long sides: [mode-2]
    not by the ends: [mode-2]
    lenghtwise grasp: [mode-1]
    use mode1: [mode-1]
    the second mode: [mode-2]
    end to end: [mode-1]
  unmatchable: [grasp it, with the fingers, mode 3, diagonally]
- task: sweep the puck to a corner
  modes: {left-corner: "", right-corner: ""}
  phrasings:
    left corner: [left-corner]
    sweep it to the right: [right-corner]
    into the corner on the left: [left-corner]
    avoid the right corner: [left-corner]
    send the puck left: [left-corner]
    RIGHT CORNER!: [right-corner]
    stay away from the left corner: [right-corner]
    either corner except the right one: [left-corner]
  unmatchable: [the corner, the far corner]
- task: pick up a cube
  modes: {front-left: "", front-right: "", back-left: "", back-right: ""}
  phrasings:
    the front left cube: [front-left]
    back right: [back-right]
    the one at the back on the left: [back-left]
    rear right cube: [back-right]
    left front: [front-left]
    not the back left one: [front-left, front-right, back-right]
    the right one in front: [front-right]
    front left or back right: [front-left, back-right]
    take the far left cube in the back row: [back-left]
    any of the front ones: [front-left, front-right]
    the nearer one on the right: [front-right]
  unmatchable: [the left one, the one in front, the center cube]
- task: put the toy away
  modes:
    mode-1: drop it in the red bin
    mode-2: put it in the top drawer
    mode-3: place it on the wooden shelf
    mode-4: put it in the bottom drawer
  phrasings:
    the bin: [mode-1]
    put it on the shelf: [mode-3]
    top drawer: [mode-2]
    use the lower drawer: [mode-4]
    toss it into the red bin: [mode-1]
    upper drawer pls: [mode-2]
    anywhere but the shelf: [mode-1, mode-2, mode-4]
    shelf or bin: [mode-1, mode-3]
    in the drawer at the bottom: [mode-4]
    not in a drawer: [mode-1, mode-3]
    stick it on the shelf: [mode-3]
    the red one: [mode-1]
    put the toy in the botom drawer: [mode-4]
    throw it in the trash: [mode-1]
  unmatchable: [the drawer, put it away, the blue bin, under the shelf, on the floor]
- task: hand me a drink
  modes:
    coke: the red can of cola
    water: the clear plastic bottle
    coffee: the white mug with a handle
  phrasings:
    I'd like a coke: [coke]
    give me the bottle: [water]
    the mug: [coffee]
    some water, please: [water]
    bring the red can: [coke]
    a cup of coffee: [coffee]
    no coffee: [coke, water]
    can I have the cola: [coke]
    the white cup: [coffee]
    neither the coke nor the water: [coffee]
    can you pass me the water: [water]
    the plastic one: [water]
  unmatchable: [a beer, something to drink, the green can]
- task: press the three buttons
  modes:
    {red-green-yellow: "", red-yellow-green: "", green-red-yellow: "", green-yellow-red: "", yellow-red-green: "", yellow-green-red: ""}
  phrasings:
    red green yellow: [red-green-yellow]
    green, then yellow, then red: [green-yellow-red]
    press yellow, red and green in that order: [yellow-red-green]
    first red then yellow and finally green: [red-yellow-green]
    yellow -> green -> red: [yellow-green-red]
    start with green, then red, end with yellow: [green-red-yellow]
  unmatchable: [press the red button, red blue green]
- task: reach the goal
  modes:
    over: go over the wall
    around_left: go around the wall on its left side
    around_right: go around the wall on its right side
    tunnel: take the shortcut through the tunnel
  phrasings:
    go over it: [over]
    around the left: [around_left]
    take the shortcut: [tunnel]
    pass the wall on the right: [around_right]
    through the tunnel: [tunnel]
    don't use the tunnel: [over, around_left, around_right]
    climb over the wall: [over]
    go round to the left: [around_left]
    keep right: [around_right]
    above the wall: [over]
    skip the shortcut: [over, around_left, around_right]
    Around Right: [around_right]
    use the short cut: [tunnel]
  unmatchable: [go around, the wall]
