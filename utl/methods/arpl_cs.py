"""ARPL+CS (Chen et al., TPAMI 2021), adapted: ARPL, with confusing samples from a GAN.

The authors' GAN generates images. This one generates standardized features.

Paper: Adversarial Reciprocal Points Learning for Open Set Recognition. Code: github.com/iCGY96/ARPL
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adam import adam

from utl.common.migrations import migrate_arpl_cs_state_dict
from utl.encoders.backbone import Backbone
from utl.learning.support_set import Batch, create_generator
from utl.methods.arpl import ARPL
from utl.methods.base import Problem, Stage, above_zero, at_least_zero
from utl.methods.feature_baselines import PointSettings, compute_distances

NOISE_DIM = 100
HIDDEN_DIM = 512


@dataclass(frozen=True)
class ARPLCSSettings(PointSettings):
    confusion_weight: float = at_least_zero(0.1)  # β
    gan_lr: float = above_zero(2e-4)


def compute_confusion_loss(distances: Tensor) -> Tensor:
    """Return exp(-mean H(softmax d)), which is minimal if all `distances` of a sample are equal."""
    log_p = distances.log_softmax(dim=1)
    return (log_p.exp() * log_p).sum(dim=1).mean().exp()


def compute_discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Return the binary cross-entropy of the real samples plus that of the generated ones."""
    return functional.softplus(-real_logits).mean() + functional.softplus(fake_logits).mean()


def compute_generator_loss(fake_logits: Tensor, distances: Tensor, weight: float) -> Tensor:
    """Return the non-saturating GAN loss, plus `weight` times the confusion loss."""
    return functional.softplus(-fake_logits).mean() + weight * compute_confusion_loss(distances)


class GANNetwork(nn.Module):
    """A two-layer network with its own Adam update.

    Adam's state is held in buffers, so a run that resumes from a checkpoint continues exactly.
    """

    moments: Tensor  # [2, values]: first and second moments of the flattened parameters
    steps: Tensor  # [parameters]

    def __init__(self, input_layer: nn.Linear, output_layer: nn.Linear) -> None:
        super().__init__()
        self.layers = nn.Sequential(input_layer, nn.LeakyReLU(0.2), output_layer)
        self.parameter_sizes = [parameter.numel() for parameter in self.parameters()]
        self.register_buffer("moments", input_layer.weight.new_zeros(2, sum(self.parameter_sizes)))
        self.register_buffer("steps", input_layer.weight.new_zeros(len(self.parameter_sizes)))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)

    def step_optimizer(self, loss: Tensor, learning_rate: float) -> None:
        parameters = list(self.parameters())
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            adam(
                params=[parameter.view(-1) for parameter in parameters],
                grads=[gradient.flatten() for gradient in gradients],
                exp_avgs=list(self.moments[0].split(self.parameter_sizes)),
                exp_avg_sqs=list(self.moments[1].split(self.parameter_sizes)),
                max_exp_avg_sqs=[],
                state_steps=list(self.steps),
                foreach=False,
                amsgrad=False,
                beta1=0.5,
                beta2=0.999,
                lr=learning_rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )


class ARPLCS(ARPL):
    name = "arpl-cs"
    trainer = "OpenARPLCS"
    Settings = ARPLCSSettings
    # Each of the authors' 100 epochs counts as two: one with confusing samples, and one without.
    default_optimiser = replace(ARPL.default_optimiser, max_epoch=200, stepsize=(60,))
    steps: Tensor

    def __init__(self, backbone: Backbone, problem: Problem, settings: ARPLCSSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.seed = problem.shots.seed
        self.steps_per_epoch = len(problem.batch_source)
        linear = self.create_linear
        self.gan_generator = GANNetwork(
            linear(NOISE_DIM, HIDDEN_DIM), linear(HIDDEN_DIM, backbone.dim)
        )
        self.discriminator = GANNetwork(linear(backbone.dim, HIDDEN_DIM), linear(HIDDEN_DIM, 1))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long, device=backbone.device))

    @classmethod
    def migrate_state_dict(cls, state_dict: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return migrate_arpl_cs_state_dict(state_dict)

    def generate_features(self, sample_count: int, generator: torch.Generator) -> Tensor:
        """Return standardized features [sample_count, dim] from the GAN's generator."""
        noise = torch.randn(sample_count, NOISE_DIM, generator=generator)
        return self.gan_generator(noise.to(self.backbone.device))

    def compute_fake_distances(self, fake_features: Tensor) -> Tensor:
        return compute_distances(self.linear(fake_features), self.points)

    def train_gan(self, real_features: Tensor, generator: torch.Generator) -> None:
        """Take one step of the discriminator, and then one of the generator."""
        discriminator = self.discriminator
        fake_features = self.generate_features(len(real_features), generator)
        discriminator_loss = compute_discriminator_loss(
            discriminator(real_features), discriminator(fake_features.detach())
        )
        discriminator.step_optimizer(discriminator_loss, self.settings.gan_lr)
        generator_loss = compute_generator_loss(
            discriminator(fake_features),
            self.compute_fake_distances(fake_features),
            self.settings.confusion_weight,
        )
        self.gan_generator.step_optimizer(generator_loss, self.settings.gan_lr)

    def compute_training_loss(self, batch: Batch) -> Tensor:
        """Return the classifier's loss. Even epochs also train the GAN, and use its samples."""
        step = int(self.steps)
        self.steps += 1
        if step // self.steps_per_epoch % 2:
            return self.loss(batch)
        generator = create_generator("confusing samples", self.seed, step)
        self.train_gan(self.standardize_features(batch.features), generator)
        fake_features = self.generate_features(len(batch.labels), generator).detach()
        confusion_loss = compute_confusion_loss(self.compute_fake_distances(fake_features))
        return self.loss(batch) + self.settings.confusion_weight * confusion_loss

    def stages(self) -> list[Stage]:
        return [
            Stage([*self.linear.parameters(), self.points, self.radius], self.compute_training_loss)
        ]
