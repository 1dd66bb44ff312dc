"""What every op promises: opcheck, one compiled graph, graph replay, and no silently lost gradient."""

import pytest
import torch
from reference import Layer, assert_right, poison
from samples import SAMPLES
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_marlin as tm

each_op = pytest.mark.parametrize("name", SAMPLES)


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "marlin":
            self.call = op, args, kwargs
        return op(*args, **kwargs or {})


def recorded_call(device, name, tokens):
    call, inputs = SAMPLES[name](device)
    arguments = inputs(tokens)
    with Recorder() as recorder:
        call(*arguments)
    return recorder.call


def with_each_tensor(change, op, args):
    """The name of each tensor argument, and the arguments with only that one changed."""
    for index, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            yield op._schema.arguments[index].name, (*args[:index], change(arg), *args[index + 1 :])


@each_op
@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_opcheck(device, name, tokens):
    torch.library.opcheck(*recorded_call(device, name, tokens))


CHANGES = {
    "strided": lambda tensor: torch.stack((tensor, torch.ones_like(tensor)), -1)[..., 0],
    "misaligned": lambda tensor: torch.cat((tensor.new_ones(1), tensor.flatten()))[1:].view(tensor.shape),
    "wider": lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.long(),
    "narrower": lambda tensor: tensor.int() if tensor.dtype == torch.int64 else tensor,
}


@each_op
@pytest.mark.parametrize("change", CHANGES)
def test_every_tensor_is_converted_or_refused(device, name, change):
    if (name, change) == ("checksum", "wider"):
        pytest.skip("a wider dtype has other bits")
    op, args, _ = recorded_call(device, name, 5)

    def result(arguments):
        outputs = op(*arguments)
        if outputs is None:  # it changed its first argument
            return arguments[0].clone()
        return [each.float() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    want = result(args)
    for argument, changed in with_each_tensor(CHANGES[change], op, args):
        try:
            got = result(changed)
        except ValueError as error:
            assert str(error).startswith(f"{argument}: ")
        else:
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)  # float32 sums in another order


@each_op
@pytest.mark.gpu
def test_any_tensor_on_the_cpu_is_refused(name):
    op, args, _ = recorded_call("cuda", name, 5)
    cases = list(with_each_tensor(torch.Tensor.cpu, op, args))
    for _, changed in cases:
        if len(cases) == 1:
            assert all(each.is_cpu for each in tree_leaves(op(*changed)))
            continue
        with pytest.raises(ValueError, match="must be on c"):
            op(*changed)


@each_op
def test_one_graph_for_all_token_counts(device, name):
    call, inputs = SAMPLES[name](device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(call, backend=counter, fullgraph=True)
    for tokens in (2, 7, 64, 65, 4097):
        arguments = inputs(tokens)
        for tensor in arguments:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        assert_identical(compiled(*arguments), call(*arguments))
    assert counter.frame_count == 1


@each_op
@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 100])
def test_graph_replay_with_new_inputs(name, tokens):
    call, inputs = SAMPLES[name]("cuda")
    static = inputs(tokens)
    call(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call(*static)
    for _ in range(3):
        fresh = inputs(tokens)
        torch._foreach_copy_(static, fresh)
        poison("cuda")
        graph.replay()
        assert_identical(out, call(*fresh))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_two_streams_and_two_graphs(tokens):
    layer = Layer("cuda", hidden=4096)
    inputs = [layer.inputs(tokens) for _ in range(2)]
    serial = [layer.module(*one) for one in inputs]
    changed = torch.zeros(2, dtype=torch.bool, device="cuda")
    streams, graphs = [torch.cuda.Stream() for _ in range(2)], [torch.cuda.CUDAGraph() for _ in range(2)]

    def calls(which):
        outputs = torch.stack([layer.module(*inputs[which]) for _ in range(100)])
        changed[which] |= (outputs != serial[which]).any()

    for which in range(2):
        with torch.cuda.graph(graphs[which]):
            calls(which)
    torch.cuda.synchronize()
    for turn in range(100):
        for which in range(2):
            with torch.cuda.stream(streams[which]):
                graphs[which].replay() if turn % 10 else calls(which)
    torch.cuda.synchronize()
    assert not changed.any()


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [8, 32])
def test_in_a_green_context(sms):
    layer, router = Layer("cuda", hidden=2048), torch.randn(128, 2048, device="cuda").bfloat16()
    inputs = [layer.inputs(tokens) for tokens in (1, 300)]

    def run():
        routed = [tm.ops.fused_router(x, router, 8)[2] for x, _, _ in inputs]
        return [each.cpu() for each in (*routed, *(layer.module(*each) for each in inputs))]

    want = run()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    context.set_context()
    try:
        got = run()
    finally:
        context.pop_context()
    for ours, theirs in zip(got, want, strict=True):
        assert_right(ours, theirs.float())


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    layer = Layer("cpu")
    with pytest.raises(ValueError, match="gate_up: must be on cuda:0 like the other tensors, got cpu"):
        layer.module(*(tensor.cuda() for tensor in layer.inputs(1)))
    with pytest.raises(
        ValueError, match="x: dtype must be torch.bfloat16 or torch.float16 on cuda:0, got torch.float32"
    ):
        layer.module.cuda()(*(tensor.cuda() for tensor in layer.inputs(1, dtype=torch.float32)))


@pytest.mark.gpu
def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    layer = Layer("cuda:1")
    layer.check(*layer.inputs(7))
    assert torch.cuda.current_device() == 0


def test_every_op_has_a_function():
    registered = {
        name.removeprefix("marlin::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("marlin::")
    }
    assert {name for name in registered if not name.startswith("_")} == set(tm.ops.__all__)
