"""s3:// buckets, through the core's S3 client."""

from noria import _core
from noria.store.aws import AwsAccount
from noria.store.buckets import Access


def open_bucket(url: str) -> _core.Bucket:
    return AwsAccount(url).open()


def access(url: str) -> Access:
    return AwsAccount(url).access()
