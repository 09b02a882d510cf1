"""Run by test_export_frameworks.py in the folder of a built export."""

import shutil

import pytest
import torch
import trial_executorch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.nn import functional
from torch.testing import assert_close

ops = torch.ops.trial


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(768))

    def forward(self, x, weight):
        y = ops.rms_norm(x, weight) + self.last
        ops.copy_(self.last, y[0])
        left, right = weight.split([256, 512])
        return y, left * torch.full([256], 2.0), right, *ops.cap(y).max(dim=1)


weight = torch.randn(768)
free = torch.export.Dim("rows", max=200)
program = torch.export.export(
    Model(), (torch.randn(5, 768), weight), dynamic_shapes=({0: free}, {})
)
ours = trial_executorch.UseKernels()
config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["last"])])
lowered = to_edge(program).transform([ours]).to_executorch(config)
assert {*ours.replaced} == {"aten::split_with_sizes_copy", "aten::max.dim", "aten::full"}
assert ours.kept["aten::add.Tensor", "it was not exported"] == 1

trial_executorch.load_kernels("build/libtrial_executorch.so")
trial_executorch.load_kernels(shutil.copy("build/libtrial_executorch.so", "again.so"))  # no abort
method = Runtime.get().load_program(lowered.buffer).load_method("forward")
last = torch.zeros(768)
for rows in (128, 3, 7):
    x = torch.randn(rows, 768)
    y = functional.rms_norm(x, [768], weight, 1e-6) + last
    assert_close(method.execute([x, weight]), [y, weight[:256] * 2, weight[256:], *(-y).max(dim=1)])
    last = y[0]


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return ops.capped_attention(q, k, v, 2.0)


q, k, v = (torch.randn(2, 5, 8) for _ in range(3))
lowered = to_edge(torch.export.export(Attention(), (q, k, v))).to_executorch()
method = Runtime.get().load_program(lowered.buffer).load_method("forward")
assert_close(method.execute([q, k, v]), [torch.softmax(torch.tanh(q @ k.mT / 2) * 2, -1) @ v])


class Bag(torch.nn.Module):
    def forward(self, table, ids):
        return ops.bag(table, ids)


table, ids = torch.randn(9, 20), torch.randint(9, [3, 4])
lowered = to_edge(torch.export.export(Bag(), (table, ids))).to_executorch()
method = Runtime.get().load_program(lowered.buffer).load_method("forward")
assert_close(method.execute([table, ids]), [table[ids].sum(1)])
with pytest.raises(RuntimeError):
    method.execute([table, ids + 9])


class Norm(torch.nn.Module):
    def forward(self, x, weight):
        return ops.rms_norm(x, weight)


with pytest.raises(trial_executorch.OpError, match="rms_norm: weight is float32"):
    torch.export.export(Norm(), (x, weight[:3]))
free = torch.export.Dim("columns", max=768)
program = torch.export.export(Norm(), (x, weight), dynamic_shapes=({}, {0: free}))
lowered = to_edge(program).to_executorch()
method = Runtime.get().load_program(lowered.buffer).load_method("forward")
with pytest.raises(RuntimeError):
    method.execute([x, weight[:3]])
