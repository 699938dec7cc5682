// Those marked `real` are beyond mini, and are left out when it is served. Each tab opens with the first that remains.

export const HOLE = "<|hole|>";

const PERSON = "Extract JSON: Ines Barlow, 34, lives in Porto.";

// mini misses many puzzles with so few clues. These are ones that it solves, which benchmarks/playground.py measures.
export const SUDOKUS = [
  { name: "32 clues", clues: "400100905000040063203900700007000010390821004000504809560000007780003020000090400" },
  { name: "36 clues", clues: "460521000000070003850006200005000901046300800928100500702008060504003029000059480" },
  { name: "28 clues", clues: "500003000079004035006080000000107490008000270100008000400301700750000006800020500" },
];

// Write and Race also run this token by token, which takes many more clues.
const EASY_SUDOKU = "831060057049058300652400981405080603307090210020630040070809004213745096084300725";

export const PROMPTS = [
  { name: "Explain", real: true, prompt: "Explain in one paragraph why distant hills look blue." },
  { name: "Code", real: true, prompt: "Write a Python function that merges overlapping intervals." },
  { name: "Count", prompt: "Count from 1 to 100" },
  { name: "Extract", prompt: PERSON },
  { name: "Solve", prompt: `Solve this sudoku:\n${EASY_SUDOKU.match(/.{9}/g).join("\n")}` },
];

export const TEXTS = [
  { name: "Code", real: true, text: `def median(values):\n    ${HOLE}\n    return result\n` },
  { name: "Letter", real: true, text: `Dear Ines,\n\nThank you for ${HOLE}. I will bring it back on ${HOLE}.\n` },
  { name: "Numbers", text: `1, 2, 3, ${HOLE}14, 15, 16` },
  { name: "Record", text: `Ines Barlow, 34, lives in Porto.\n{"name": "Ines Barlow", "age": ${HOLE}"}` },
  { name: "Two holes", text: `10, 11, 12, ${HOLE}18, 19, 20\n95, 96, 97, ${HOLE}104, 105, 106` },
];

const person = (city) => `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": ${city}
  },
  "required": ["name", "age", "city"],
  "additionalProperties": false
}`;

export const SCHEMAS = [
  {
    name: "Recipe",
    real: true,
    prompt: "Give me a recipe for pancakes.",
    schema: `{
  "type": "object",
  "properties": {
    "title": {"type": "string"},
    "minutes": {"type": "integer", "maximum": 30},
    "steps": {
      "type": "array",
      "items": {"type": "string"},
      "maxItems": 4
    }
  },
  "required": ["title", "minutes", "steps"],
  "additionalProperties": false
}`,
  },
  { name: "Upper case", prompt: PERSON, schema: person('{"enum": ["LISBON", "PORTO"]}') },
  { name: "Any city", prompt: PERSON, schema: person('{"type": "string"}') },
];
