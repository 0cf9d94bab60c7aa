"""What the package uses of torch beyond its documented API. A release that changes one fails here, by name.

The kernels use too much of Numba's internals for that, so pyproject.toml bounds its version.
"""

import ctypes
import importlib
import re
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import autograd, rpc
from torch.nn.parallel import DistributedDataParallel

from monolith_torch.kernels.intrinsics.openmp import FUNCTIONS

ROOT = Path(__file__).parents[1]


def test__disable_dynamo_keeps_a_function_out_of_the_graph():
    @torch._disable_dynamo
    def hidden():
        return torch.compiler.is_compiling()

    assert torch.compile(lambda: (torch.compiler.is_compiling(), hidden()), backend="eager")() == (
        True,
        False,
    )


def test__orig_mod_is_the_model_within_a_compiled_one():
    model = nn.Linear(1, 1)
    assert torch.compile(model, backend="eager")._orig_mod is model


def test__is_zerotensor_tells_a_gradient_without_memory():
    seen, values = [], torch.ones(2, requires_grad=True) * 2
    values.register_hook(lambda gradient: seen.append(gradient._is_zerotensor()))
    values.sgn().sum().backward()
    assert seen == [True] and not values._is_zerotensor()


def test__dynamo_is_the_compiler():
    """tests/cli/test_start.py shows that a run does without it."""
    assert importlib.import_module("torch._dynamo").optimize


def test__python_dispatch_shows_the_operations_of_an_initializer():
    seen, weights = [], torch.empty(3, 2, device="meta")

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func, *args[1:]))
            return args[0]

    with Watch():
        nn.init.normal_(weights, std=2)
    assert seen == [(torch.ops.aten.normal_.default, 0, 2)]


def test__make_subclass_makes_a_leaf_of_the_class():
    class Own(nn.Parameter):
        pass

    made = torch.Tensor._make_subclass(Own, torch.zeros(()).expand(2, 3), True)
    assert (type(made), made.is_leaf, made.requires_grad, made.stride()) == (Own, True, True, (0, 0))


def test__version_tells_that_zero_grad_has_been():
    model = nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    before = model.bias.grad._version
    model.zero_grad(set_to_none=False)
    assert model.bias.grad._version != before


@pytest.mark.parametrize(
    ("hook", "action"),
    [
        ("_apply", lambda model: model.double()),
        ("_save_to_state_dict", lambda model: model.state_dict()),
        ("_load_from_state_dict", lambda model: model.load_state_dict({})),
    ],
)
def test_a_module_calls_this_of_its_children(hook, action):
    calls = []
    action(nn.Sequential(type("Child", (nn.Module,), {hook: lambda *given: calls.append(given)})()))
    assert [len(given) for given in calls] == [{"_apply": 2, "_save_to_state_dict": 4}.get(hook, 8)]


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test__get_active_ddp_module_tells_a_replicated_forward(group_of_one):
    model, active = nn.Linear(1, 1), []
    model.register_forward_hook(lambda *_: active.append(DistributedDataParallel._get_active_ddp_module()))
    (replicated := DistributedDataParallel(model))(torch.ones(1))
    model(torch.ones(1))
    assert active == [replicated, None]


def test__set_params_and_buffers_to_ignore_for_model_is_heeded(group_of_one):
    model = nn.Linear(1, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert DistributedDataParallel(model).parameters_to_ignore == {"bias"}


def test__is_avx512_bf16_supported_tells_what_the_processor_has():
    assert torch.cpu._is_avx512_bf16_supported() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test__are_functorch_transforms_active_tells_a_transformed_call():
    seen, is_active = [], torch._C._are_functorch_transforms_active
    torch.vmap(lambda row: (seen.append(is_active()), row)[1])(torch.ones(2))
    assert (seen, is_active()) == ([True], False)


def test__C_links_to_openmp():
    library = ctypes.CDLL(torch._C.__file__)
    assert [name for name in FUNCTIONS if not hasattr(library, name)] == []


def test_the_parts_of_init_rpc_are_there():
    """tests/ps/test_transports.py puts them to work."""
    options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"])
    assert options.num_worker_threads > 1 and rpc._is_current_rpc_agent_set() is False
    assert callable(autograd._init) and callable(rpc.api._init_rpc_states)
    arguments = re.findall(r"[(,] ?(\w+): ", rpc.TensorPipeAgent.__init__.__doc__)
    assert arguments[1:] == [
        "store",
        "name",
        "rank",
        "world_size",
        "rpc_backend_options",
        "reverse_device_maps",
        "devices",
    ]


def test_each_private_name_of_torch_in_the_package_is_named_here():
    sources = "".join(file.read_text() for file in ROOT.glob("monolith_torch/**/*.py"))
    used = set(re.findall(r"\b(?:torch|nn|dist|rpc|autograd)(?:\.[a-zA-Z]\w*)*\.(_[a-zA-Z]\w*)", sources))
    assert "_disable_dynamo" in used
    assert {name for name in used if not re.search(rf"\.{name}\b", Path(__file__).read_text())} == set()


def test_numba_is_bounded_at_the_release_that_the_tests_run_on():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = [each for each in project["dependencies"] if each.startswith("numba")]
    (minor,) = re.findall(r"^numba==0\.(\d+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert requirement.endswith(f",<0.{int(minor) + 1}")
