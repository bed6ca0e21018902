"""What the tests of cudnn_dropout and of its state share."""

import struct
import zlib

import torch

from leanops import cudnn_dropout
from op_table import P

SEED = 1234


def sample(*shape, device, dtype=torch.float32):
    """Distinct values away from zero, so that a zero in the output is a dropped element."""
    return (torch.rand(shape, device=device) + 1).to(dtype)


def masks(state, device, count=1):
    x = torch.ones(4099, device=device)
    return torch.stack([cudnn_dropout(x, P, state=state) != 0 for _ in range(count)]).cpu()


def assert_dropped(result, source, kept, p=P):
    # cuDNN takes p as a float32, which bounds the precision of its scale.
    rtol = max(torch.finfo(source.dtype).eps, 4 * torch.finfo(torch.float32).eps)
    torch.testing.assert_close(result.double(), source.double() * kept / (1 - p), rtol=rtol, atol=0)


def saved_form(seed=SEED, calls=0, generators=b"", version=1):
    """A state written from the layout in docs/cudnn.md."""
    body = struct.pack("<qQQ", seed, calls, len(generators)) + generators
    return torch.frombuffer(
        bytearray(b"leandrop" + struct.pack("<II", version, zlib.crc32(body)) + body), dtype=torch.uint8
    )
