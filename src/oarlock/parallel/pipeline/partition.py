"""Cuts a model's blocks into contiguous chunks of about equal size."""

from bisect import bisect_left
from itertools import accumulate


def balance(sizes: list[int], count: int) -> list[int]:
    """The chunk of each item, for `count` contiguous chunks of which the largest is as small as can be."""
    sums = [0, *accumulate(sizes)]

    def fewest(start: int, limit: int) -> int:
        chunks = 0
        while start < len(sizes):
            start, chunks = bisect_left(sums, sums[start] + limit + 1) - 1, chunks + 1
        return chunks

    limits = range(max(sizes), sums[-1] + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: fewest(0, limit) <= count)]
    chunks: list[int] = []
    for left in range(count, 0, -1):
        start = len(chunks)
        possible = [
            end
            for end in range(start + 1, len(sizes) - left + 2)
            if sums[end] - sums[start] <= limit and fewest(end, limit) < left
        ]
        # On a tie the earlier chunk takes more, since the last one also computes the loss.
        even = (sums[-1] - sums[start]) / left
        _, negated_end = min((abs(sums[end] - sums[start] - even), -end) for end in possible)
        chunks += [count - left] * (-negated_end - start)
    return chunks
