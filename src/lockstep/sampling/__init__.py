"""What surrounds the `sample` op: the masks of grammars and budgets before it, and further logprobs after it."""
