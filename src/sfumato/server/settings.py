"""What the operator chooses, and the limits that no request may pass."""

from dataclasses import dataclass, field

MAX_BYTES = 16 << 20  # in a body; a full context of prose is about 1 MiB
MAX_DEPTH = 128
# These three bound each native call on a body's data, such as to parse or print it, during which no other thread runs.
MAX_VALUES = 300_000  # in a body's JSON; a full context is 262,144 token ids
MAX_FRACTIONS = 50_000  # numbers with a point or an exponent, which are slow to print
MAX_DIGITS = 400  # in a row, in a number; the largest float has 309
MAX_FIELDS = 1024  # in an object whose fields an API names; schemas and arguments may have more
MAX_STOPS = 64
MAX_CHOICES = 16  # replies to one request: its prompts, times `n`
LONGEST_STOP = 1024  # characters
MAX_OTHERS = 1 << 18  # characters of other files that are searched for ones to show; far fewer fit beside a hole
QUEUE = 4096


@dataclass(frozen=True)
class Settings:
    name: str = "sfumato"  # the model's id
    api_key: str | None = field(default=None, repr=False)
    queue: int = QUEUE  # requests held at once, running or waiting
    hosts: tuple[str, ...] = ()  # names that the server answers to, besides the local ones
    origins: tuple[str, ...] = ()  # other sites whose pages may call it
    is_fallback: bool = False  # the model is `mini`, and only because no other was named or pulled
    queue_bytes: int = 1 << 30  # for the bodies of all requests, and the answers that are on their way
    keep_alive: float = 5.0  # seconds of silence in a stream before a ping
    patience: float = 60.0  # seconds for a client to send or take the next piece of a body
    stall: float = 600.0  # seconds without a pass before /health fails; one pass on a CPU can take a minute
