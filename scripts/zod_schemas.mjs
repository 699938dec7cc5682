// Writes the JSON Schemas of everyday zod types, as zod 4 and zod-to-json-schema (for zod 3) spell them.
//
// In any folder: npm install zod zod-to-json-schema, copy this file there, and
// node zod_schemas.mjs > tests/structured/zod_schemas.json
import { z as z4 } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const everyday = (z) => {
  const point = z.object({ x: z.number(), y: z.number() });
  const category = z.object({ name: z.string(), children: z.array(z.lazy(() => category)) });
  return {
    person: z.object({ name: z.string().min(1), age: z.number().int().nonnegative(), nick: z.string().optional() }),
    scores: z.record(z.string(), z.number()),
    hours: z.record(z.enum(["mon", "tue"]), z.number().int().max(24)),
    contact: z.object({ email: z.string().email(), site: z.string().url().nullable() }),
    ids: z.object({ uuid: z.string().uuid(), ulid: z.string().ulid(), cuid: z.string().cuid2(), nano: z.string().nanoid() }),
    affixes: z.object({ key: z.string().startsWith("sk-"), file: z.string().endsWith(".pdf"), q: z.string().includes("?") }),
    upload: z.object({ data: z.string().base64(), token: z.string().base64url() }),
    money: z.object({ amount: z.number().positive().multipleOf(0.01), currency: z.string().length(3).regex(/^[A-Z]+$/) }),
    booking: z.object({ at: z.string().datetime(), local: z.string().datetime({ offset: true }), day: z.string().date() }),
    timer: z.object({ start: z.string().time(), length: z.string().duration() }),
    shape: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("circle"), radius: z.number().gt(0) }),
      z.object({ kind: z.literal("square"), side: z.number().gt(0).lt(100) }),
    ]),
    mixed: z.object({ id: z.union([z.string(), z.number().int()]), level: z.union([z.literal(1), z.literal(2)]) }),
    row: z.tuple([z.string(), z.number(), z.boolean()]),
    command: z.tuple([z.enum(["run", "stop"])]).rest(z.number()),
    line: z.object({ from: point, to: point }),
    category,
    both: z.intersection(z.object({ a: z.boolean() }).passthrough(), z.object({ b: z.null() }).passthrough()),
    settings: z.object({ theme: z.enum(["dark", "light"]).default("dark"), extra: z.any() }).partial().catchall(z.boolean()),
    account: z.object({ password: z.string().regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/), mood: z.string().emoji() }),
    hosts: z.array(z.object(z.ipv4 ? { ip: z.ipv4(), v6: z.ipv6(), net: z.cidrv4() } : { ip: z.string().ip() })).min(1).max(2),
  };
};

const spelled = (label, types, write) => Object.entries(types).map(([name, type]) => [`${name} (${label})`, write(type)]);
const all = [...spelled("zod 4", everyday(z4), z4.toJSONSchema), ...spelled("zod 3", everyday(z3), zodToJsonSchema)];
console.log(`{\n${all.map((pair) => pair.map((part) => JSON.stringify(part)).join(": ")).join(",\n")}\n}`);
