"""Weight sync for any PyTorch trainer and replica. Nothing here imports torch until it is given a tensor."""

from noria.sync.follower import Follower
from noria.sync.publisher import Publisher
from noria.sync.shards import Cut, Shard

__all__ = ["Cut", "Follower", "Publisher", "Shard"]
