import gc
import os
import signal
import tempfile

# As the command does.
gc.set_threshold(100_000)

# trackio reads this when it is imported, which TRL does too.
_TRACKIO = tempfile.TemporaryDirectory(prefix="noria-trackio-")
# Where transformers copies the code of a model's repository.
_MODEL_CODE = tempfile.TemporaryDirectory(prefix="noria-modules-")
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ACCESS_KEY_ID="",
    GRADIO_ANALYTICS_ENABLED="False",
    TRACKIO_DIR=_TRACKIO.name,
    HF_MODULES_CACHE=_MODEL_CODE.name,
    OMP_WAIT_POLICY="PASSIVE",
)
os.environ.pop("AWS_CA_BUNDLE", None)

import psutil
import pytest
from s3_server import S3Server
from tiny import make_model

# A shell ignores Ctrl-C in its background jobs, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def new_children():
    """Lists the child processes that this test has started and that are still there."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama folder with a byte-level tokenizer and a chat template."""
    return make_model(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server
