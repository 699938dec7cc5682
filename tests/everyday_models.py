"""Fifty pydantic types such as people write, each with a valid value. Keys are not in the order of the fields."""

import collections
import dataclasses
import enum
import ipaddress
import math
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import pydantic as p
from pydantic import BaseModel, Field
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

T = TypeVar("T")
ID = "9f1c2d3e-4a5b-4c6d-8e7f-0a1b2c3d4e5f"


def model(config=None, **fields):
    return p.create_model("Model", __config__=config, **fields)


class Colour(enum.StrEnum):
    RED = "red"
    TEAL = "teal"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=130)


class Staff(Person):
    desk: int | None = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class Page(BaseModel, Generic[T]):
    items: list[T]
    total: p.NonNegativeInt


class Stay(BaseModel):
    first: date
    last: date

    @p.model_validator(mode="after")
    def in_order(self):
        if self.last < self.first:
            raise ValueError("it ends before it starts")
        return self


class Shelf(BaseModel):
    number: int

    @p.field_validator("number")
    @classmethod
    def even(cls, number):
        if number % 2:
            raise ValueError("shelves have even numbers")
        return number


@dataclasses.dataclass
class Point:
    x: float
    y: float


class Film(TypedDict):
    title: str
    year: int


class Pair(NamedTuple):
    key: str
    count: int


ADA = '{"age": 36, "name": "Ada"}'
MODELS = {
    "person": (Person, ADA),
    "inherited": (Staff, '{"desk": null, "age": 36, "name": "Zo\\u00eb"}'),
    "nested": (model(reader=Person, days=(int | None, None)), f'{{"days": 7, "reader": {ADA}}}'),
    "list of models": (list[Person], f"[{ADA}, {ADA}]"),
    "models by name": (dict[str, Person], f'{{"a": {ADA}}}'),
    "optional model": (Person | None, "null"),
    "generic": (Page[Person], f'{{"total": 1, "items": [{ADA}]}}'),
    "recursive": (Tree, '{"children": [{"value": 2}], "value": 1}'),
    "tagged union": (model(pet=(Cat | Dog, Field(discriminator="kind"))), '{"pet": {"good": true, "kind": "dog"}}'),
    "union": (model(id=int | str, pet=Cat | Dog), '{"pet": {"lives": 9, "kind": "cat"}, "id": "x"}'),
    "enums": (model(colour=Colour, level=Level), '{"level": 2, "colour": "teal"}'),
    "literal": (Literal["yes", "no", 3], '"no"'),
    "literal keys": (dict[Literal["a", "b"], int], '{"b": 1, "a": 2}'),
    "enum keys": (model(stock=dict[Colour, int]), '{"stock": {"teal": 4}}'),
    "integer keys": (dict[int, bool], '{"-3": true, "12": false}'),
    "patterned keys": (dict[Annotated[str, Field(pattern="^[a-z]{2}$")], bool], '{"pt": true}'),
    "set": (model(tags=set[str]), '{"tags": ["b", "a"]}'),
    "frozen set": (frozenset[Colour], '["teal", "red"]'),
    "tuples": (model(at=tuple[float, float], rest=tuple[int, ...]), '{"rest": [], "at": [1e-7, -2.50]}'),
    "deque": (collections.deque[int], "[1, 2.0]"),
    "bounded list": (p.conlist(bool, min_length=1, max_length=3), "[true]"),
    "money": (model(price=(float, Field(gt=0, multiple_of=0.01))), '{"price": 19.99}'),
    "minutes": (model(slot=(int, Field(ge=0, lt=60, multiple_of=15))), '{"slot": 45}'),
    "decimal": (model(fee=Decimal, tax=Decimal), '{"tax": 0.2, "fee": "12.50"}'),
    "short decimal": (model(fee=p.condecimal(ge=0, max_digits=6, decimal_places=2)), '{"fee": "1234.50"}'),
    "rates": (model(lr=p.PositiveFloat, p=(float, Field(ge=0, le=1))), '{"p": 1.0, "lr": 3e-15}'),
    "no limit": (model(limit=(float, math.inf), n=p.NegativeInt), '{"n": -9007199254740993}'),
    "strict": (model(n=p.StrictInt, ok=p.StrictBool), '{"ok": false, "n": 3}'),
    "lengths": (model(code=(str, Field(min_length=2, max_length=4))), '{"code": "\\ud83d\\ude42/\\/"}'),
    "pattern": (model(word=(str, Field(pattern=r"^\w{2,8}$"))), '{"word": "José"}'),
    "stripped": (model(name=p.constr(strip_whitespace=True, to_lower=True, min_length=1)), '{"name": " Ada"}'),
    "dates": (
        model(day=date, at=datetime, opens=time),
        '{"opens": "09:30", "at": "2024-02-29T10:00:00", "day": "2024-02-29"}',
    ),
    "zones": (model(a=p.AwareDatetime, n=p.NaiveDatetime), '{"n": "2024-01-05 10:00:00", "a": "2024-01-05T10:00:00Z"}'),
    "past": (model(born=p.PastDate), '{"born": "1815-12-10"}'),
    "duration": (model(length=timedelta), '{"length": "P1DT1.5S"}'),
    "uuids": (model(id=uuid.UUID, key=p.UUID4), f'{{"key": "{ID}", "id": "{ID}"}}'),
    "urls": (model(home=p.HttpUrl, any=p.AnyUrl), '{"any": "mailto:a@example.org", "home": "https://example.org/é"}'),
    "path": (model(file=Path), '{"file": "C:\\\\notes\\\\a.txt"}'),
    "bytes": (model(raw=bytes, packed=p.Base64Bytes), '{"packed": "aGk=", "raw": "hi"}'),
    "secret": (model(password=p.SecretStr), '{"password": "hunter2"}'),
    "addresses": (model(v4=ipaddress.IPv4Address, any=p.IPvAnyAddress), '{"any": "fe80::1", "v4": "192.0.2.1"}'),
    "network": (model(net=ipaddress.IPv4Network), '{"net": "192.0.2.0/24"}'),
    "anything": (model(meta=dict[str, Any], value=p.JsonValue), '{"value": [1, {}], "meta": {"a": {"b": null}}}'),
    "aliases": (model({"alias_generator": to_camel, "extra": "forbid"}, first_name=str), '{"firstName": "Ada"}'),
    "extras": (model({"extra": "allow"}, id=int), '{"note": "x", "id": 1, "more": [2]}'),
    "field validator": (Shelf, '{"number": 12}'),
    "model validator": (Stay, '{"last": "2024-05-02", "first": "2024-05-01"}'),
    "dataclass": (Point, '{"y": 2, "x": -0.5}'),
    "typed dict": (Film, '{"year": 1927, "title": "Metropolis"}'),
    "named tuple": (p.RootModel[list[Pair]], '[["a", 1]]'),
}
