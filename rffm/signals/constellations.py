"""The points of the linear modulations, at any scale. docs/signals.md says where each comes from."""

import cmath
import math

Points = tuple[complex, ...]


def levels(order: int) -> Points:
    """The odd numbers on both sides of zero."""
    return tuple(range(1 - order, order, 2))


def ask(order: int) -> Points:
    return tuple(range(order))


def psk(order: int) -> Points:
    return _ring(order, 1, 0.5 if order == 4 else 0)


def qam(order: int) -> Points:
    """A square, or where there is none, a cross: the next square without its corners."""
    side = math.isqrt(order if math.isqrt(order) ** 2 == order else order * 9 // 8)
    corner = math.isqrt((side**2 - order) // 4)
    square = (i + 1j * q for i in levels(side) for q in levels(side))
    return tuple(point for point in square if min(abs(point.real), abs(point.imag)) < side - 2 * corner)


# For each ring: its points, its radius, and the first point's angle as a share of the angle between two.
_APSK_RINGS: dict[int, list[tuple[int, float, float]]] = {
    16: [(4, 1, 0.5), (12, 2.85, 0.5)],
    32: [(4, 1, 0.5), (12, 2.84, 0.5), (16, 5.27, 0)],
    64: [(8, 1, 0.5), (16, 2.2, 0.5), (20, 3.6, 0.5), (20, 5.2, 0.5)],
    128: [(8, 1, 0.5), (16, 2, 0.5), (24, 3, 0.5), (32, 4, 0.5), (48, 5, 0.5)],
}


def apsk(order: int) -> Points:
    return tuple(point for ring in _APSK_RINGS[order] for point in _ring(*ring))


def _ring(count: int, radius: float, first: float) -> Points:
    return tuple(cmath.rect(radius, 2 * math.pi * (index + first) / count) for index in range(count))
