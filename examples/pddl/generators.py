"""Writes problems of any size for the two domains in this folder.

python examples/pddl/generators.py gripper 30 > gripper_30.pddl
"""

import argparse
import tempfile
from pathlib import Path


def triangle_tireworld(size):
    """A triangle of one-way roads, with `2 * size + 1` locations on a side."""
    side = 2 * size + 1
    places = [(row, column) for row in range(1, side + 1) for column in range(1, side + 2 - row)]
    facts = ["(car-at l-1-1)", "(tyre-good)"]
    for row, column in places:
        here, is_last = f"l-{row}-{column}", row + column == side + 1
        if row % 2 == 1 and not is_last:
            facts.append(f"(road {here} l-{row}-{column + 1})")
        if row % 2 == 0 or (row > 1 and column % 2 == 1):
            facts.append(f"(road l-{row - 1}-{column} {here})")
            facts.append(f"(road {here} l-{row - 1}-{column + 1})")
        if row % 2 == 0 or (row > 1 and (column == 1 or is_last)):
            facts.append(f"(spare-at {here})")
    objects = " ".join(f"l-{row}-{column}" for row, column in places) + " - location"
    return _problem("triangle-tireworld", size, objects, facts, [f"(car-at l-1-{side})"])


def gripper(size):
    """`size` balls, which all go from the first room to the second."""
    balls = [f"ball-{number}" for number in range(1, size + 1)]
    objects = f"room-a room-b - room left right - hand {' '.join(balls)} - ball"
    facts = ["(robot-in room-a)", "(empty left)", "(empty right)"]
    facts += [f"(ball-in {ball} room-a)" for ball in balls]
    return _problem("gripper", size, objects, facts, [f"(ball-in {ball} room-b)" for ball in balls])


GENERATORS = {"triangle_tireworld": triangle_tireworld, "gripper": gripper}


def domain_path(domain):
    return Path(__file__).with_name(f"{domain}.pddl")


def load(domain, size, **options):
    """Returns the `kn.Problem` of that size, by way of a temporary file."""
    import keras_noisy as kn  # Late, since writing a file needs no TensorFlow.

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problem.pddl")
        path.write_text(GENERATORS[domain](size))
        return kn.planning.load(domain_path(domain), path, **options)


def _problem(domain, size, objects, facts, goals):
    indent = "\n    "
    return (
        f"(define (problem {domain}-{size})\n"
        f"  (:domain {domain})\n"
        f"  (:objects {objects})\n"
        f"  (:init{indent}{indent.join(facts)})\n"
        f"  (:goal (and{indent}{indent.join(goals)})))\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domain", choices=GENERATORS)
    parser.add_argument("size", type=int)
    arguments = parser.parse_args()
    print(GENERATORS[arguments.domain](arguments.size), end="")
