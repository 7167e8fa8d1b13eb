"""Each key of TRL's configs works, or is answered with what to do instead."""

import dataclasses

import pytest
import trl
from noria.config.file import make_config
from noria.config.settings import Config
from runs import settings

import noria


def test_every_key_of_trls_is_known_or_has_advice():
    classes = (trl.GRPOConfig, trl.AsyncGRPOConfig, trl.ModelConfig, trl.ScriptArguments)
    keys = {field.name for each in classes for field in dataclasses.fields(each) if field.init}
    with pytest.raises(noria.BadInput) as refusal:
        make_config(settings("model", "out") | dict.fromkeys(keys - Config.model_fields.keys(), "secret"))
    assert "unknown key" not in str(refusal.value) and "secret" not in str(refusal.value)
    assert "use_vllm is not a key of Noria's; remove it: replicas always generate" in str(refusal.value)


def test_values_that_say_what_noria_does_anyway_are_accepted():
    plain = settings("model", "out")
    assert make_config(plain | {"num_iterations": 1, "optim": "adamw_torch", "report_to": "none"}) == make_config(plain)
    assert make_config(plain | {"report_to": "wandb"}).report_to == ["wandb"]
    with pytest.raises(noria.BadInput, match=r"num_iterations .* each sample is trained on once"):
        make_config(plain | {"num_iterations": 2})
    with pytest.raises(noria.BadInput, match="did you mean 'eval_steps'"):
        make_config(plain | {"eval_step": 2})
