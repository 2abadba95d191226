"""Best-of-N fine-tuning: sample several completions of each prompt, and imitate the best of them."""

from pydantic import Field

import burnish


class BestOfN(burnish.OnlineMethod):
    default_lr = 1e-5

    class Settings(burnish.OnlineMethod.Settings):
        top: int = Field(1, gt=0, description="Completions of each prompt to imitate.")

    def collect(self, groups):
        """Every completion has been sampled and has its reward. Return those to train on."""
        kept = []
        for group in groups:
            ranked = sorted(group.completions, key=lambda each: each.reward, reverse=True)
            # A completion that is no better than the worst has nothing to teach.
            best = [each for each in ranked[: self.settings.top] if each.reward > ranked[-1].reward]
            self.metrics.mean("best_reward", [each.reward for each in best])
            kept.append(group.keeping(best))
        return kept

    def loss(self, batch):
        """One value a token. The loop sums them and divides by the step's number of tokens."""
        return -self.policy.logps(batch)


if __name__ == "__main__":
    settings = BestOfN.Settings(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data=[{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(10) for b in range(10)],
        reward="number",
        holdout=0.2,
        max_new_tokens=16,
        out="runs/best-of-n",
    )
    burnish.train(settings, method=BestOfN)
