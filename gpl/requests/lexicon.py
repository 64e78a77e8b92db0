"""The English words that free-text requests may use besides those of a run's names, descriptions and tasks."""

NEGATION = "not"
ALTERNATIVE = "or"
CLAUSE_BOUNDARY = ","
QUANTIFIER = "any"

# Regular expressions over space-separated words, which are replaced in this order.
REWRITE_RULES = (
    (r"(can|could|would|will|may) (you|i|we)|i (d|would) (like|prefer)|let s|how about|what about", ""),
    (r"right (now|away|there|here)|all right|this time|for now|from now on|in (that|this) order|as well", ""),
    (r"^(no|nope) ,", ""),
    (r"no (?=the|use|take|go|do|try)\w+", "no-comma"),  # Either a correction or a negation, so it stays unknown.
    (r"(pick\w*|lift\w*)((?: \w+){0,3}?) up", r"\1\2"),
    (r"(slid\w+|push\w*|mov\w+|hand|bring) (it|them) over(?= ,|$)", r"\1"),
    (r"(left|right) hand", r"\1"),
    (r"(mode|option|number) one", r"\1 1"),
    (r"(any\w*|every\w*|all|either|whichever|whatever)((?: \w+){0,3}?) but", r"\2 not"),
    (r"(don|doesn|shouldn|mustn|can) t|dont|cannot|no longer|no more", NEGATION),
    (
        r"instead of|rather than|other than|(except|apart|aside) (for|from)|away from|clear of|out of the way of",
        NEGATION,
    ),
    (r"no|never|neither|nothing|avoid\w*|except|exclud\w+|without|skip|ignore|forget", NEGATION),
    (r"(switch|change) from", NEGATION),
    (r"stop (\w+ing)", r"not \1"),
    (r"nor", ALTERNATIVE),
    (r"but", CLAUSE_BOUNDARY),
    (r"anything|anywhere|whichever|either", QUANTIFIER),
)


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These never distinguish modes.
FUNCTION_WORDS = _split_words("""
    a an the this that these those it its them they one ones thing things some s i me my we us you your ll d m re
    of to for with by at from in into on onto via toward towards and then so is are be which there here
    please pls plz thanks thank ok okay yes yeah hey hi just now again instead only always actually maybe kindly
    do doing go going use using try trying take taking get give bring fetch have want need like prefer choose select
    should must could would will let make sure switch change aim head keep stay stick most very
""")

# These distinguish modes only in a mode's name. Descriptions use them interchangeably.
PLACEMENT_WORDS = _split_words("put place set drop move toss throw send store pass")

# These distinguish modes if a name or a description has them or a synonym, and are otherwise ignored.
OPTIONAL_WORDS = _split_words("""
    can side hand way route path option mode number strategy approach object item target direction row robot arm gripper
    grasp grab grip hold pick lift carry touch climb reach past next
""")

# These are ignored where they agree with the order in which a request names a mode's steps.
FIRST_STEP_WORDS = _split_words("first start starting begin")
LAST_STEP_WORDS = _split_words("last lastly finally end ending finish")

# A word stands for the others of a group only if the run's names and descriptions do not have the word itself.
SYNONYM_GROUPS = tuple(
    _split_words(group)
    for group in (
        "grasp grab grip hold pick lift carry",
        "push shove slide nudge",
        "pull drag tug",
        "rotate turn twist spin",
        "press tap hit",
        "close shut",
        "sweep brush wipe",
        "top upper up high",
        "bottom lower down",
        "front forward foreground",
        "back rear behind backward background",
        "middle center centre central mid",
        "over above",
        "under below beneath underneath",
        "around round",
        "through thru",
        "near nearby closer",
        "far farther further distant",
        "big large huge",
        "small little tiny",
        "fast quick quickly",
        "slow slowly",
        "gentle gently soft softly",
        "straight direct directly",
        "lengthwise lengthways longways",
        "crosswise crossways widthwise",
        "vertical vertically upright",
        "horizontal horizontally flat",
        "clockwise cw",
        "counterclockwise anticlockwise ccw",
        "gray grey",
        "purple violet",
        "wood wooden",
        "cube block brick",
        "cup mug",
        "plate dish",
        "can tin",
        "bin trash garbage rubbish",
        "box crate carton",
        "cloth towel rag",
        "door doorway gate",
        "edge rim lip",
        "shelf shelves",
        "1 first 1st",
        "2 two second 2nd",
        "3 three third 3rd",
        "4 four fourth 4th",
        "5 five fifth 5th",
        "6 six sixth 6th",
    )
)
