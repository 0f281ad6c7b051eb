import pytest
import torch

from sglang_accel_plugins.host.seams import TESTED_VERSIONS
from tests.support import engines, models


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="takes minutes: ci/test -m slow"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("gpus") and torch.cuda.device_count() < 2:
            item.add_marker(pytest.mark.skip(reason="needs several NVIDIA GPUs"))


@pytest.fixture(scope="session", params=TESTED_VERSIONS)
def host(request):
    return engines.find_host(request.param)


@pytest.fixture
def either_host(request):
    """For a test with several cases, which take turns on the versions."""
    turn = sum(request.node.callspec.indices.values())
    return engines.find_host(TESTED_VERSIONS[turn % len(TESTED_VERSIONS)])


@pytest.fixture(scope="session")
def old_host():
    return engines.find_host(TESTED_VERSIONS[0])


@pytest.fixture(scope="session")
def new_host():
    return engines.find_host(TESTED_VERSIONS[-1])


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.save(models.llama(), tmp_path_factory.mktemp("llama"))
