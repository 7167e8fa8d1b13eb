"""hf:// buckets: through the Hub's S3 gateway if there are keys for it, and otherwise through huggingface_hub."""

from noria import _core
from noria.store.aws import GatewayAccount, gateway_keys
from noria.store.buckets import Access


def open_bucket(url: str) -> _core.Bucket:
    if gateway_keys():
        return GatewayAccount(url).open()

    from noria.store.hub_bucket import HubBucket

    (bucket := HubBucket(url)).keys("run.json")
    return bucket


def access(url: str) -> Access:
    _core.BucketUrl.parse(url)
    return GatewayAccount(url).access() if gateway_keys() else Access()
