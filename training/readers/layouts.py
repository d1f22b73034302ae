"""Which shape a file has, by what most of its first rows have in common, and which each odd row has."""

from collections import Counter
from dataclasses import replace
from typing import Any

from .mapping import Mapping, UnclearShape
from .names import ENVELOPES, MOST_COLUMNS, Record, dotted, listed, locate, shown
from .ratings import verdict_of
from .records import BadRow, Notes
from .shapes import OtherTraining, Shape, as_rated, recognise

MOST_LAYOUTS = 256


def sample_of(records: list[Record]) -> Record:
    """One record with every column of these, each with a value of its commonest sort."""
    return {key: _typical([record.get(key) for record in records]) for key in _keys(records)}


def _keys(records: list[Record]) -> dict[str, None]:
    return dict.fromkeys(key for record in records for key in record)


def _is_filled(value: Any) -> bool:
    return value not in (None, "", [])


def _typical(values: list[Any]) -> Any:
    filled = list(filter(_is_filled, values)) or [value for value in values if value is not None] or [None]
    sorts = [(type(value), verdict_of(value) is None) for value in filled]
    return filled[sorts.index(Counter(sorts).most_common(1)[0][0])]


class Layouts:
    """The shape for each set of keys. JSON rows need not all have the same, and one may first appear late."""

    def __init__(self, first: list[Record], mapping: Mapping, notes: Notes) -> None:
        self._mapping, self._notes = mapping, notes
        self._shapes: dict[tuple[str, ...], Shape | str] = {}
        self._unused: dict[str, None] = {}
        self.sample = sample_of(first)
        chosen = {step for name in mapping.columns.values() for step in locate(self.sample, name)[:1]}
        self._chosen = {key: value for key, value in self.sample.items() if key in chosen}
        usual = {
            key: value
            for key, value in self.sample.items()
            if key in chosen or 2 * sum(record.get(key) is not None for record in first) >= len(first)
        }
        try:
            self.main = recognise(usual, mapping)
        except OtherTraining:
            raise
        except UnclearShape:
            self.main = recognise(usual := self.sample, mapping)
        filled = {
            key for key in usual if 2 * sum(_is_filled(record.get(key)) for record in first) >= len(first)
        }
        if not mapping.answer_column:
            self.main = as_rated(self.main, self.sample, filled)
        self._remember(tuple(usual), self.main)

    def shape_of(self, record: Record) -> Shape:
        if None in record.values():  # tables of JSON give each row the columns of all the others
            record = {key: value for key, value in record.items() if value is not None}
        keys = tuple(record)
        shape = self._shapes.get(keys) or self._remember(keys, self._recognise(record))
        if isinstance(shape, str):
            raise BadRow(shape)
        return shape

    def _recognise(self, record: Record) -> Shape | str:
        typical = {key: self.sample[key] for key in record if _is_filled(self.sample.get(key))}
        try:
            shape = recognise(self._chosen | record | typical, self._mapping)
        except OtherTraining as other:
            return f"holds {other.what.partition(' (')[0]}, unlike the first rows"
        except UnclearShape:
            return self.main
        if shape.rejected and not (shape.whole or self.main.rejected or self.main.rated):
            return "holds preference pairs, unlike the first rows"
        shape = self._keeping_ratings(shape, self.main.rated)
        return shape if shape.kind == self.main.kind else self.main

    def _keeping_ratings(self, shape: Shape, rated: bool) -> Shape:
        """A download keeps its own, however few of its rows have one."""
        is_download = (shape.whole, shape.verdict) == (
            ("messages",),
            ("good",),
        ) and not self._mapping.answer_column
        return replace(shape, rated=is_download or (rated and bool(shape.verdict)))

    def _remember(self, keys: tuple[str, ...], shape: Shape | str) -> Shape | str:
        if len(self._shapes) == MOST_LAYOUTS:
            self._shapes.popitem()
        self._shapes[keys] = shape
        if isinstance(shape, Shape):
            used = shape.used() | self._wrappers()
            if len(self._unused) < MOST_COLUMNS:
                self._unused |= dict.fromkeys(shown(key) for key in keys if key not in used)
            if shape.input:
                self._notes.add(f"{listed([dotted(shape.input)])} follows the prompt, after a blank line.")
            if shape.warning:
                self._notes.add(shape.warning)
        return shape

    def _wrappers(self) -> set[str]:
        """Columns whose contents are columns of the row too."""
        objects = ((key, self.sample.get(key)) for key in ENVELOPES)
        return {
            key for key, value in objects if isinstance(value, dict) and value.keys() <= self.sample.keys()
        }

    def note_unused(self, but: tuple[str, ...]) -> None:
        if unused := [name for name in self._unused if name not in but]:
            self._notes.add(f"Columns that are not used: {listed(unused)}.")
