// The doctor on what the real pipeline logs: each bottleneck is built into a simulated run, and its advice followed.

#include <gtest/gtest.h>

#include "noria/metrics/diagnosis.h"
#include "rollout/simulation.h"

namespace noria::rollout {
namespace {

struct Patient {
  Options options{.max_completion_length = 400, .groups_per_step = 4, .max_steps = 120};
  World world{.step = 0.2, .publish = 0.01, .length_sigma = 0.5, .replicas = 2};

  metrics::Diagnosis examine() const {
    const Simulation run(options, world);
    metrics::History history = run.records;
    for (std::size_t step = 0; step < history.size(); ++step) {
      history[step].insert({{"step", step + 1},
                            {"perf/fwd_bwd_s", world.step},
                            {"perf/step_s", world.step + history[step].at("perf/rollout_wait_s")}});
    }
    return metrics::diagnose(history, {.max_inflight = 1.0 * options.max_inflight_tasks,
                                       .queue_maxsize = 1.0 * options.queue_maxsize,
                                       .max_staleness = 1.0 * options.max_staleness,
                                       .weight_sync_steps = 1.0 * options.weight_sync_steps,
                                       .max_steps = 1.0 * options.max_steps,
                                       .samples_per_step = 32,
                                       .num_generations = 8});
  }

  void follow(const metrics::Advice& advice) {
    const std::map<std::string, int*> settings{{"max_inflight_tasks", &options.max_inflight_tasks},
                                               {"max_staleness", &options.max_staleness},
                                               {"queue_maxsize", &options.queue_maxsize},
                                               {"replicas", &world.replicas},
                                               {"weight_sync_steps", &options.weight_sync_steps}};
    if (advice.text.starts_with("Write the rewards with async def")) {
      world.rewards_at_once = 64;
    } else if (advice.text.starts_with("No setting is seen to waste")) {
      world.step /= 2;
    } else {
      *settings.at(advice.setting) = std::stoi(advice.value);
    }
  }
};

void expect_cure(std::string_view bottleneck, std::string_view setting, void (*induce)(Patient&)) {
  for (unsigned seed = 1; seed <= 2; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Patient patient;
    patient.world.seed = seed;
    induce(patient);
    const metrics::Diagnosis before = patient.examine();
    ASSERT_EQ(name(before.bottleneck), bottleneck) << testing::PrintToString(before.evidence);
    const metrics::Advice& advice = before.advice.at(0);
    ASSERT_EQ(advice.setting, setting);
    EXPECT_GT(advice.gain, 1.3);
    patient.follow(advice);
    const double gain = before.figures.at("step_s") / patient.examine().figures.at("step_s");
    EXPECT_NEAR(gain / advice.gain, 1, 0.2) << advice.text;
  }
}

TEST(Doctor, Trainer) {
  expect_cure("trainer", "", [](Patient& patient) { patient.world.step = 1; });
}

TEST(Doctor, ReplicasThatQueue) {
  expect_cure("generation", "replicas", [](Patient& patient) { patient.world.hardware.slots = 4; });
}

TEST(Doctor, ReplicasThatAreBoundByArithmetic) {
  expect_cure("generation", "replicas", [](Patient& patient) {
    patient.options.max_staleness = 8;
    patient.world.step = 1;
    patient.world.hardware = {.slots = 1000, .step_per_slot = 1.5};
  });
}

TEST(Doctor, InflightCap) {
  expect_cure("inflight_cap", "max_inflight_tasks", [](Patient& patient) { patient.options.max_inflight_tasks = 6; });
}

TEST(Doctor, QueueSize) {
  expect_cure("inflight_cap", "queue_maxsize", [](Patient& patient) {
    patient.options.queue_maxsize = 32;
    patient.world.step = 0.1;
  });
}

TEST(Doctor, Reward) {
  expect_cure("reward", "", [](Patient& patient) { patient.world.reward = 0.15; });
}

TEST(Doctor, SlowStageOfAShortRunIsNotTakenForGeneration) {
  for (const int steps : {8, 10, 14, 20}) {
    Patient patient;
    patient.options.max_steps = steps;
    patient.options.max_staleness = 16;
    patient.world.step = 0.02;
    patient.world.token = 0.0001;
    patient.world.replicas = 0;
    patient.world.reward = 1;
    patient.world.rewards_at_once = 64;
    EXPECT_EQ(name(patient.examine().bottleneck), "reward") << steps;
  }
}

TEST(Doctor, SlowBucket) {
  expect_cure("sync", "weight_sync_steps", [](Patient& patient) { patient.world.publish = 1.5; });
}

TEST(Doctor, Staleness) {
  expect_cure("staleness", "max_staleness", [](Patient& patient) { patient.options.max_staleness = 0; });
  expect_cure("staleness", "max_staleness", [](Patient& patient) {
    patient.options.max_staleness = 1;
    patient.world.step = 0.1;
  });
}

}  // namespace
}  // namespace noria::rollout
