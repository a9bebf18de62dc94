import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Give each test a Dynamo that has seen nothing, the same random numbers, and no gradients."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--samples", type=int, default=48, metavar="N", help="of each operator in f32; an eighth in other types"
    )
