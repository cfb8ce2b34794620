import pytest
import torch
from jobs import skip


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        skip("gpu", "PyTorch sees none")
    return request.param
