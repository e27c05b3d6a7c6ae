"""Loading and saving lose nothing."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import suture
from suture import passes
from tests.support import normal, parse

NEGATE = "g (float[2] x) => (float[2] y) {y = Neg(x)}"
STORAGE_TYPES = [
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "bfloat16"),
    *("int4", "uint4", "float4_e2m1fn", "int2", "uint2"),
]


def with_metadata():
    model = parse(NEGATE, w=normal(2000))
    model.producer_name, model.doc_string, model.model_version, model.domain = "maker", "ünï", 7, "org.example"
    model.graph.value_info.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [2000]))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.graph.quantization_annotation.add(tensor_name="x").quant_parameter_tensor_names.add(key="S", value="w")
    model.graph.initializer[0].data_location = TensorProto.DEFAULT
    graph = model.graph
    for part in (model, graph, graph.node[0], graph.input[0], graph.output[0], graph.initializer[0]):
        part.metadata_props.add(key="note", value="kept")
        part.doc_string = "kept"
    model.training_info.add().algorithm.name = "training"
    return model


def with_old_ir():
    text = "g (float[2000] x, float[2000] w) => (float[2000] y) {y = Add<broadcast = 1>(x, w)}"
    return parse(text, opset=6, ir_version=3, w=normal(2000))


def with_every_type():
    kinds = [getattr(ml_dtypes, name) for name in STORAGE_TYPES] + [bool, np.float16, np.uint64, np.complex64]
    sizes = {"empty": 0, "small": 3, "large": 20001}  # odd, so that packed types end inside a byte
    values = {
        f"{np.dtype(kind).name}_{label}": (np.arange(size) % 2 + 0.0).astype(kind)
        for kind in kinds
        for label, size in sizes.items()
    }
    return parse(NEGATE, opset=25, ir_version=13, **values)


def with_typed_lists_and_strings():
    model = parse(NEGATE, words=np.array(["a", "", "ü" * 5000], object))
    for kind in (TensorProto.FLOAT, TensorProto.INT64, TensorProto.FLOAT16, TensorProto.INT4):
        model.graph.initializer.append(helper.make_tensor(f"list{kind}", kind, [3001], np.arange(3001) % 5))
    return model


def sparse(name):
    values, indices = normal(2000), np.arange(2000) * 2
    return helper.make_sparse_tensor(numpy_helper.from_array(values, name), numpy_helper.from_array(indices), [4000])


def with_sparse():
    model = parse(NEGATE)
    model.graph.sparse_initializer.append(sparse("s"))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=sparse("c")))
    return model


def constant(name):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(normal(2000, seed=len(name))))


def with_functions_and_subgraphs():
    text = """g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] p) {p = local.Twice<alpha = 0.5>(x)},
                   else_branch = e () => (float[2] q) {q = Neg(x)}>}
        <domain: "local", opset_import: ["": 21]> Twice <alpha> (a) => (b) {b = LeakyRelu<alpha: float = @alpha>(a)}"""
    model = parse(text, imports=', "local": 1')
    branch = model.graph.node[0].attribute[0].g
    branch.initializer.append(numpy_helper.from_array(normal(3000), "inner"))
    branch.node.append(constant("in_branch"))
    model.functions[0].node.append(constant("in_function"))
    return model


MODELS = [
    with_metadata,
    with_old_ir,
    with_every_type,
    with_typed_lists_and_strings,
    with_sparse,
    with_functions_and_subgraphs,
]


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("form", ["proto", "bytes", "mapped file"])
def test_a_pass_that_does_nothing_changes_no_byte(make, form, tmp_path, mapped):
    model = make()
    (path := tmp_path / "in.onnx").write_bytes(serialized := model.SerializeToString())
    result = passes.Pipeline([lambda model: None]).run({"proto": model, "bytes": serialized}.get(form, path))
    suture.save(result, tmp_path / "out.onnx")
    assert result.to_proto() == model
    assert (tmp_path / "out.onnx").read_bytes() == serialized == model.SerializeToString()


@pytest.mark.parametrize("make", MODELS)
def test_values_survive_external_data(make, tmp_path):
    suture.save(model := make(), path := tmp_path / "m.onnx", external_data=True)
    graphs = [model.graph, *(attribute.g for node in model.graph.node for attribute in node.attribute)]
    for loaded in (suture.load(path), suture.load(onnx.load(path))):
        for tensor in (tensor for graph in graphs for tensor in graph.initializer):
            found, expected = loaded.initializers[tensor.name].values, numpy_helper.to_array(tensor)
            assert found.dtype == expected.dtype
            assert found.tolist() == expected.tolist() or found.tobytes() == expected.tobytes()


def test_external_data_in_functions_and_attributes_follows_the_model(tmp_path):
    (tmp_path / "in").mkdir()
    source = tmp_path / "in" / "m.onnx"
    onnx.save(with_functions_and_subgraphs(), source, save_as_external_data=True, convert_attribute=True)
    assert suture.load(source).to_proto().functions == with_functions_and_subgraphs().functions
    suture.save(source, tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").graph == onnx.load(source).graph


def test_a_sparse_initializer_reads_dense():
    dense = suture.load(with_sparse()).initializers["s"].values
    np.testing.assert_array_equal(dense.reshape(-1, 2), np.stack([normal(2000), np.zeros(2000)], 1))


def test_a_doc_string_that_is_not_utf8(tmp_path):
    model = parse(NEGATE, w=normal(2000))
    for part in (model, model.graph, model.graph.node[0], model.graph.initializer[0]):
        part.doc_string = "####"
    serialized = model.SerializeToString().replace(b"####", "模型".encode("gbk"))
    for source in (serialized, onnx.ModelProto.FromString(serialized)):
        suture.save(source, tmp_path / "m.onnx")
        assert (tmp_path / "m.onnx").read_bytes() == serialized


def test_a_proto_may_change_after_it_is_loaded():
    model = suture.load(proto := with_metadata())
    proto.graph.initializer[0].raw_data = bytes(8000)
    proto.graph.node[0].doc_string = "changed"
    assert model.to_proto() == with_metadata()


def test_every_node_case_of_onnx():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    assert len(cases) > 1500
    assert [case.name for case in cases if suture.load(case.model).to_proto() != case.model] == []
