"""Each family gives exactly what docs/families.md says of it. They take turns at the slower steps."""

import pytest
import transformers
from families import PAGE, STEPS, find_families, published, sweep
from released import TRANSFORMERS
from turns import share

SLOWER = ("quantize_while_loading", "save", "transformers_reads", "compile")
# Where transformers 5.17 gives other cells than the release that the page was written with.
ON_5_17 = {
    "axk2": {"generate": "growing"},
    "deepseek_v32": {"generate": "growing"},
    "deepseek_v4": {"generate": "growing"},
    "glm5_next": {"transformers_reads": "yes", "generate": "growing"},
    "glm_moe_dsa": {"generate": "growing"},
    "hy_v4": {"generate": "growing"},
    "inkling_mm_model": {"generate": "static"},
    "kimi_linear": {"transformers_reads": "yes"},
    "minimax_m3_vl": {"transformers_reads": "yes"},
    "qwen3_omni_moe_thinker": {"generate": "fused; transformers' fails"},
    "qwen4_exp": {"compile": "nor in floats", "generate": "growing"},
    "qwen4_exp_text": {"compile": "nor in floats", "generate": "growing"},
}
REFUSED_ON_5_17 = dict.fromkeys(
    ("aria", "aria_text"),
    "Experts must follow transformers' experts interface, of two stacked projections, got a AriaTextMoELayer",
)


def expected(family):
    row = published()[family]
    if TRANSFORMERS != "5.17" or isinstance(row, str):
        return row
    cells = dict(zip(STEPS, row, strict=True)) | ON_5_17.get(family, {})
    return REFUSED_ON_5_17.get(family, list(cells.values()))


@pytest.mark.parametrize("family", published())
def test_every_family(family):
    if family not in find_families():
        pytest.skip(f"transformers {transformers.__version__} lacks it")
    slower = share(SLOWER, len(SLOWER), list(published()).index(family))
    steps = [step for step in STEPS if step in slower or step not in SLOWER]
    want = expected(family)
    if not isinstance(want, str):
        want = [cell for step, cell in zip(STEPS, want, strict=True) if step in steps]
    assert sweep(family, steps) == want


def test_the_page_names_every_family_of_transformers():
    missing = sorted(set(find_families()) - set(published()))
    advice = f"docs/families.md lacks {missing}: run python tests/families.py --write"
    if f"transformers {transformers.__version__}," in PAGE.read_text():
        assert not missing, advice
        assert find_families() == sorted(published())
    elif missing:
        pytest.skip(advice)
