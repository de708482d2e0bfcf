"""How large PDDL files may be. A file past a limit is refused before it uses up time or memory."""

from typing import NamedTuple

DEFAULT_MAX_ACTIONS = 20_000


class Limit(NamedTuple):
    """The most that a file may have of something.

    Attributes:
        unit: What is counted, in the plural.
        advice: How to get below the limit.
    """

    most: int
    unit: str
    advice: str

    def check(self, count: int, subject: str = "it", *, is_partial: bool = False) -> None:
        """Raises a `ValueError` past the limit. `is_partial` says that counting stopped early."""
        if count > self.most:
            amount = f"at least {count:,}" if is_partial else f"{count:,}"
            raise ValueError(
                f"{subject} is too large: it has {amount} {self.unit}, and the limit is "
                f"{self.most:,}. {self.advice}"
            )

    def grown_for(self, max_actions: int) -> "Limit":
        """Returns the limit in proportion to a `max_actions` above the default."""
        most = self.most * max(max_actions, DEFAULT_MAX_ACTIONS) // DEFAULT_MAX_ACTIONS
        return self._replace(most=most)


_USE_PARAMETERS = "Write actions with parameters, in place of one for each choice of objects."

# The text.
NESTING = Limit(100, "levels of parentheses", "Join nested `and` and `when` into flat ones.")
WORD_LENGTH = Limit(255, "characters", "Use a shorter name.")

# The domain.
DOMAIN_WORDS = Limit(300_000, "words", _USE_PARAMETERS)
SCHEMAS = Limit(5_000, "actions", _USE_PARAMETERS)
PREDICATES = Limit(5_000, "predicates", "Give predicates arguments, in place of one for each fact.")
TYPES = Limit(1_000, "types", "Use predicates in place of some.")
PARAMETERS = Limit(50, "parameters", "Split it.")
CONDITIONS = Limit(1_000, "conditions", "Split it.")
# Independent random effects multiply the outcomes: this allows ten coin tosses in one action.
OUTCOMES = Limit(1_024, "outcomes", "Split it.")
EFFECT_ATOMS = Limit(
    1_000_000, "atoms in the outcomes of its effects", "Split the actions with most outcomes."
)
# An ASNet makes several Keras layers for each.
MODULES = Limit(1_000, "actions and predicates for an ASNet", _USE_PARAMETERS)

# The problem. These grow with `max_actions`.
_FEWER_OBJECTS = "Use fewer objects, or raise `max_actions`, which raises this limit too."
FILE_BYTES = Limit(10_000_000, "bytes", _FEWER_OBJECTS)
PROBLEM_WORDS = Limit(300_000, "words", _FEWER_OBJECTS)
MEMBERSHIPS = Limit(2_000_000, "pairs of an object and one of its types", _FEWER_OBJECTS)
MATCHES = Limit(2_000_000, "matches of a condition to try in grounding", _FEWER_OBJECTS)
GROUND_ATOMS = Limit(1_000_000, "atoms in its ground actions", _FEWER_OBJECTS)
PROPOSITIONS = Limit(100_000, "propositions", _FEWER_OBJECTS)
MASK_BYTES = Limit(1_000_000_000, "bytes of ground conditions and effects", _FEWER_OBJECTS)

# The network gathers a feature vector for each connection: at width 16, 320 MB for 5 million.
PREDICATE_CONNECTIONS = Limit(5_000_000, "connections", "Use fewer objects.")
CONNECTIONS = Limit(20_000_000, "connections", "Use fewer objects.")
