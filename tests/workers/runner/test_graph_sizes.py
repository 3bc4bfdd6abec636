import pytest

from outrider.configs.engine import Hardware, resolve
from outrider.configs.settings import Settings
from outrider.workers.messages import StepSize
from outrider.workers.runner.graph_sizes import graph_sizes


@pytest.mark.parametrize("num_prompts", [1, 2, 15])
@pytest.mark.parametrize("num_tokens", [15, 128, 512, 1009, 1024])
def test_a_graph_holds_any_step_of_1024_prompt_tokens(num_prompts, num_tokens):
    config = resolve(Settings(max_running_requests=48), Hardware(1, False))
    sizes, longest = graph_sizes(config, is_sharded=False), num_tokens - num_prompts + 1
    for shape, max_rows in config.tree_shapes.max_rows.items():
        for num_trees in (0, 1, max_rows):
            step = StepSize(shape, num_trees, num_prompts, num_tokens, longest)
            assert any(size.holds(step) for size in sizes), step
