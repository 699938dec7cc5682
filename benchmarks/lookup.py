"""Prompt lookup against none, in turns: `python benchmarks/lookup.py HuggingFaceTB/SmolLM2-360M-Instruct`."""

import argparse
import statistics

import sfumato

TEXT = """The harbour at Marrow Bay was built in 1871, when the herring came so close to shore that children caught \
them in baskets. For forty years the town grew. It had two chapels, a rope works, a school with a brass \
bell, and a railway that ran along the cliff to the junction at Denby. Every autumn some three hundred boats \
tied up along the quay, and the women who gutted the catch slept in lofts above the smokehouses.

Then the shoals moved north. The rope works closed first, and the railway followed it in the hard winter of \
1932. Families left for the cities, carrying what they could. Those who stayed turned to crabs and lobsters, \
which needed smaller boats and fewer hands. Grass grew between the stones of the quay, and the school bell \
was sold to a farmer, who used it to call his men to dinner.

Today about six hundred people live in the town. In summer the number doubles, as walkers come down from the \
coast path to eat at the old customs house. A retired teacher keeps a small museum in the lifeboat shed, \
where visitors can see nets, photographs and a model of the last steam drifter. She opens it on Tuesday and \
Saturday, or whenever somebody knocks at her door. Last spring she found the bell in a barn, and she hopes \
to hang it again before the end of the year."""
KEEP = "Keep everything else the same."
PROMPTS = {
    "a rewrite": f"Rewrite the following text, replacing the word 'Denby' with 'Alston'. {KEEP}\n\n{TEXT}",
    "a story": "Write a story about a fox who learns to sail.",
    "an explanation": "Explain how vaccines work.",
}
SAMPLED = {"temperature": 0.8, "max_tokens": 150}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    llm = sfumato.load(options.model, quantize=options.quantize)
    for name, prompt in PROMPTS.items():
        settings = {"temperature": 0, "max_tokens": 400} if name == "a rewrite" else SAMPLED
        replies = {False: [], True: []}
        for turn in range(options.rounds):
            for lookup in (False, True) if turn % 2 else (True, False):
                replies[lookup].append(llm.generate(prompt, mode="causal", seed=turn, lookup=lookup, **settings))
        pairs = list(zip(*replies.values(), strict=True))
        assert all(plain.token_ids == quick.token_ids for plain, quick in pairs)
        ratios = [quick.timings.tokens_per_second / plain.timings.tokens_per_second for plain, quick in pairs]
        plain, quick = pairs[-1]
        print(
            f"{name}: {statistics.median(ratios):.2f}x ({' '.join(f'{one:.2f}' for one in ratios)}); the last had "
            f"{len(plain.token_ids)} tokens in {quick.forward_passes} passes, "
            f"{plain.timings.tokens_per_second:.0f} and {quick.timings.tokens_per_second:.0f} tokens/s"
        )
        if name == "a rewrite":
            print(f"  the change was {'made' if 'Alston' in quick.text else 'not made'}")


if __name__ == "__main__":
    main()
