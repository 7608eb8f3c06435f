"""Formulas in a form that does not depend on the order or grouping of their sums and products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# An atom is a name and its arguments. A term is a set of (atom, exponent).
Atom = tuple[Any, ...]
Term = frozenset[tuple[Atom, float]]


@dataclass(frozen=True)
class Formula:
    """A sum of terms, each with a coefficient. Products of sums are not multiplied out."""

    terms: frozenset[tuple[Term, float]]

    def __add__(self, other: Any) -> Formula:
        return Formula(_merged(self.terms, lift(other).terms))

    def __mul__(self, other: Any) -> Formula:
        (a, a_times), (b, b_times) = self._as_one_term(), lift(other)._as_one_term()
        return _single(_merged(a, b), a_times * b_times)

    def __pow__(self, exponent: float) -> Formula:
        term, coefficient = self._as_one_term()
        # The root of a square is not what was squared.
        if exponent % 1 and (coefficient < 0 or any(power % 2 == 0 for _, power in term)):
            term, coefficient = frozenset({(("group", self), 1)}), 1
        return _single(frozenset((a, power * exponent) for a, power in term), coefficient**exponent)

    def __sub__(self, other: Any) -> Formula:
        return self + lift(other) * -1

    def __truediv__(self, other: Any) -> Formula:
        return self * lift(other) ** -1

    def _as_one_term(self) -> tuple[Term, float]:
        return (
            next(iter(self.terms))
            if len(self.terms) == 1
            else (frozenset({(("group", self), 1)}), 1)
        )

    @property
    def constant(self) -> float:
        return dict(self.terms).get(frozenset(), 0.0)

    @property
    def is_constant(self) -> bool:
        return not any(term for term, _ in self.terms)

    def factors(self) -> Iterator[tuple[Atom, float]]:
        """Each atom with its exponent, at any depth."""
        for term, _ in self.terms:
            for atom, exponent in term:
                yield atom, exponent
                for argument in atom[1:]:
                    yield from argument.factors() if isinstance(argument, Formula) else ()

    def skeleton(self) -> frozenset[Any]:
        """The formula without its coefficients."""

        def bare(atom: Atom) -> Atom:
            return tuple(part.skeleton() if isinstance(part, Formula) else part for part in atom)

        return frozenset(frozenset((bare(a), power) for a, power in term) for term, _ in self.terms)


def _merged(a: frozenset[Any], b: frozenset[Any]) -> frozenset[Any]:
    totals = Counter(dict(a))
    totals.update(dict(b))
    return frozenset(item for item in totals.items() if item[1] != 0)


def _single(term: Term, coefficient: float) -> Formula:
    return Formula(frozenset({(term, coefficient)}))


def lift(value: Any) -> Formula:
    return value if isinstance(value, Formula) else _single(frozenset(), float(value))


def atom(name: str, *arguments: Any) -> Formula:
    return _single(frozenset({((name, *arguments), 1)}), 1)
