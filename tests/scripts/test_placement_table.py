import pytest
from life_size import MODELS
from placement_table import MACHINES, landing, needs, published_rows

# The whole table takes too long to plan, so each model and each machine is checked once.
CELLS = list(zip(MODELS, [*list(MACHINES)[4::-1], *list(MACHINES)[5:]], strict=True))


@pytest.mark.parametrize(("model", "machine"), CELLS)
def test_the_table_of_popular_models_is_current(model, machine):
    rows = published_rows()
    published = dict(zip(rows["Model"], rows[model], strict=True))
    expected = (needs(model), landing(model, machine))
    assert (rows[model][:3], published[machine]) == expected, "Run scripts/placement_table.py."
