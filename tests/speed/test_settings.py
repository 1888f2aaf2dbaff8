import pytest

from harness.errors import InputError
from harness.matrix.case import Case
from harness.matrix.loading import read_matrix

CHAT = "{name: chat, input: 8, output: 4, concurrency: 2}"


def benchmarks_by_graph(tmp_path, text):
    (tmp_path / "m.yaml").write_text(f"backend: cpu\n{text}")
    matrix = read_matrix(tmp_path / "m.yaml")
    first = {axis: values[0] for axis, values in matrix.axes.items()}
    return [Case(matrix, first | {"graph": graph}).benchmarks for graph in matrix.axes["graph"]]


def test_layers_merge_by_name_and_an_empty_list_removes_all(tmp_path):
    eager, compiled, default = benchmarks_by_graph(
        tmp_path,
        f"""
benchmarks: [{CHAT}, {{name: long, input: 99, output: 1, concurrency: 1}}]
axes:
  model: tiny-qwen
  graph:
    eager: {{Benchmarks: {{name: Chat, input: "16", output: 4, concurrency: 2, published: 7.5}}}}
    compile: {{benchmarks: []}}
    default:
""",
    )
    assert [(each.input, each.published) for each in eager] == [(16, 7.5), (99, None)]
    assert compiled == []
    assert [each.request_count for each in default] == [8, 4]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (f"[{CHAT}, {CHAT}]", "two are named 'chat'"),
        ("{name: a, input: 8, output: 4}", "'concurrency' is required"),
        ("{name: a, input: 8, output: 0, concurrency: 1}", "output: expected greater than 0"),
        ("{name: a, input: 8, output: 1, concurrency: 1, published: nan}", "published: expected"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, written, cause):
    with pytest.raises(InputError, match=f"m.yaml:3.*{cause}"):
        benchmarks_by_graph(tmp_path, f"axes: {{model: tiny-qwen, graph: eager}}\nbenchmarks: {written}")
