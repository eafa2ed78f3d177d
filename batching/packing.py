"""Groups a batch's items by length, so that the model computes little padding."""

from collections.abc import Sequence


def padded_groups(lengths: Sequence[int], allowance: int) -> list[list[int]]:
    """Indices in groups of similar length, longest first, each needing at most `allowance` tokens of padding.

    The allowance is what one more model call costs, counted in tokens.
    """
    groups: list[list[int]] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups and (padding := padding + lengths[groups[-1][0]] - lengths[index]) <= allowance:
            groups[-1].append(index)
        else:
            groups.append([index])
            padding = 0
    return groups
