"""Writes train.jsonl and test.jsonl for the example in docs/training.md. No date is in both."""

import json
import random
from datetime import date, timedelta
from pathlib import Path

rng = random.Random(0)
days = [date(1950, 1, 1) + timedelta(days) for days in rng.sample(range(36_500), 20_200)]
forms = ("{0.day} {0:%B} {0.year}", "{0:%B} {0.day}, {0.year}", "{0:%a}, {0.day} {0:%b} {0.year}")

for name, some in (("test.jsonl", days[:200]), ("train.jsonl", days[200:])):
    rows = ({"prompt": f"ISO date: {rng.choice(forms).format(day)}", "response": day.isoformat()} for day in some)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
