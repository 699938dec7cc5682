// Those marked `real` are beyond mini, and are left out when it is served. Each tab opens with the first that remains.

export const HOLE = "<|hole|>";

const PERSON = "Extract JSON: Ines Barlow, 34, lives in Porto.";

export const SUDOKUS = [
  { name: "32 clues", clues: "800006400004000032015000980600700309250630718000020050073001200400500807000400000" },
  { name: "36 clues", clues: "700100250350080009010002030400029000823000406000608372080900065009001020005076940" },
  { name: "28 clues", clues: "017080000800000006000040387080403000000900005500670009073200900190700204004000000" },
  { name: "Clear", clues: "0".repeat(81) },
];

export const PROMPTS = [
  { name: "Explain", real: true, prompt: "Explain in one paragraph why distant hills look blue." },
  { name: "Code", real: true, prompt: "Write a Python function that merges overlapping intervals." },
  { name: "Count", prompt: "Count from 1 to 100" },
  { name: "Extract", prompt: PERSON },
  { name: "Solve", prompt: `Solve this sudoku:\n${SUDOKUS[0].clues}` },
];

export const TEXTS = [
  { name: "Code", real: true, text: `def median(values):\n    ${HOLE}\n    return result\n` },
  { name: "Letter", real: true, text: `Dear Ines,\n\nThank you for ${HOLE}. I will bring it back on ${HOLE}.\n` },
  { name: "Numbers", text: `1, 2, 3, ${HOLE}14, 15, 16` },
  { name: "Record", text: `Ines Barlow, 34, lives in Porto.\n{"name": "Ines Barlow", ${HOLE}: "Porto"}` },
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
