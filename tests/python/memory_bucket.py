"""A bucket in Python that calls `before` first, for injecting faults."""

from noria import Bucket, NotFound


class MemoryBucket(Bucket):
    def __init__(self, **options):
        super().__init__("memory://", poll_interval_s=0.01, **options)
        self.objects, self.before = {}, lambda key: None

    def upload(self, key, pieces):
        self.before(key)
        if key in self.objects:
            return False
        self.objects[key] = b"".join(pieces)
        return True

    def download(self, key, start):
        self.before(key)
        if key not in self.objects:
            raise NotFound(key)
        return [self.objects[key][start:]]

    def listing(self, folder):
        self.before(folder)
        return list(self.objects)

    def delete(self, key):
        self.before(key)
        self.objects.pop(key, None)


def pause_at(prefix, arrived, wait):
    """A `before` for the keys that start so."""
    return lambda key: key.startswith(prefix) and (arrived.set(), wait())
