"""The rate and the length that a round gets where its owner names none. docs/recipe.md has the evidence."""

from nodeagent.protocol.specs import DEFAULT_LR, WHOLE_MODEL, Recipe

SMALL_STUDENT, ITS_RATE = 135e6, 2e-3
UNKNOWN_STUDENT = 1e9  # parameters; its rate is within a factor of two for students from 135M to 8B
TUNED_RANK = TUNED_BATCH = 16
# Of the rate for examples. They start from a model that can answer, so continuing lowers them no further.
SHARES = {"dpo": 0.07, "kto": 0.2, "reward": 1 / 7}
REWARDED_PROMPTS = 8  # in a step
CONTINUED_RATE = 1 / 5  # at the full rate, continuing has been seen to undo what the adapter had learned


def default_rate(recipe: Recipe, parameters: int | None, continues: bool = False) -> float:
    """LoRA's falls as the student widens, which it does about as the cube root of its parameters."""
    if recipe.method in WHOLE_MODEL:
        rate = DEFAULT_LR[recipe.method]
    else:
        rate = ITS_RATE * min(1, SMALL_STUDENT / (parameters or UNKNOWN_STUDENT)) ** (1 / 3)
        # A higher rank moves the weights further at the same rate, and a smaller batch is noisier.
        rate *= (min(1, TUNED_RANK / recipe.rank) * min(1, recipe.batch_size / TUNED_BATCH)) ** 0.5
    rate = float(f"{rate:.1e}")
    if recipe.objective in SHARES:
        return float(f"{rate * SHARES[recipe.objective]:.2e}")
    return float(f"{rate * CONTINUED_RATE:.2e}") if continues else rate


def fill_in(recipe: Recipe, given: set[str], parameters: int | None, continues: bool = False) -> None:
    """`Recipe`'s own defaults cannot change, since they say what stored rounds did."""
    if recipe.objective == "reward" and "batch_size" not in given:
        recipe.batch_size = REWARDED_PROMPTS
    if "lr" not in given:
        recipe.lr = default_rate(recipe, parameters, continues)
    wanted = recipe.early_stop or ("early_stop" not in given and recipe.objective == "sft")
    recipe.early_stop = wanted and not (recipe.epochs or recipe.max_steps)
