"""Shrinks the plan's limits, so that small inputs take the paths of large ones."""

from unittest import mock

from logitless.ops import plan

# Several chunks, parts and slabs everywhere, and no logits held between the passes.
SMALLEST = dict.fromkeys(["slab", "one_pass", "teacher", "scratch", "top_k", "encoded_weight", "encoded_scratch"], 0)
SMALLEST |= {"cpu_block": (64, 6400), "gpu_block": (64, 6400)}


def limits(**changes):
    return mock.patch.object(plan, "LIMITS", plan.LIMITS._replace(**changes))


def on_card(card):
    return mock.patch.object(plan, "card_of", lambda *_: card)
