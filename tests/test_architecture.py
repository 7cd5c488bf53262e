"""The gateway's modules form layers, as docs/architecture.md promises."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent.parent / "crates/gateway/src"


def read_module_source(module_path):
    files = sorted(module_path.rglob("*.rs")) if module_path.is_dir() else [module_path]
    return re.sub(r"//.*", "", "".join(file.read_text() for file in files))


def build_import_graph(directory, path_prefix):
    """Maps each module in `directory` to the sibling modules that it names after `path_prefix`."""
    modules = {path.stem: path for path in directory.iterdir() if path.stem not in ("lib", "mod")}
    graph = {}
    for name, path in modules.items():
        imported_paths = re.findall(rf"\b{path_prefix}::(\w+|\{{[^}}]*\}})", read_module_source(path))
        graph[name] = set(re.findall(r"\w+", " ".join(imported_paths))) & modules.keys() - {name}
    return graph


def test_top_level_modules_have_no_import_cycle():
    module_order = list(TopologicalSorter(build_import_graph(SOURCE_DIRECTORY, "crate")).static_order())
    layers = ["settings", "state", "pipeline", "retry", "handlers", "node"]
    assert [name for name in module_order if name in layers] == layers


def test_pipeline_stages_have_no_import_cycle():
    module_order = list(TopologicalSorter(build_import_graph(SOURCE_DIRECTORY / "pipeline", "super")).static_order())
    stages = ["guard", "route", "estimate", "reserve", "send", "relay", "attempt"]
    assert [name for name in module_order if name in stages] == stages
