"""GEL (Wang et al., CVPR 2023), adapted: an energy score from global and local similarity.

The feature map is the frozen encoder's patches, pooled to 5 x 5 cells.

Paper: arXiv 2304.11855. Code: github.com/00why00/Glocal
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.methods.base import Classifier, Problem, at_least_zero
from utl.methods.meta_learning import WAY_COUNT, Episode, MetaLearner, make_query_labels
from utl.scores import Decision

GRID_SIZE = 5
ENERGY_MARGIN = 1  # the target energy is below -1 for known images, and above 1 for unknown ones


@dataclass(frozen=True)
class GELSettings:
    energy_weight: float = at_least_zero(0.1)


def pool_patches(patches: Tensor) -> Tensor:
    """Pool a square grid of `patches` [images, patches, dim] to [images, GRID_SIZE², dim]."""
    side = math.isqrt(patches.shape[1])
    maps = patches.transpose(1, 2).unflatten(2, (side, side))
    return functional.adaptive_avg_pool2d(maps, GRID_SIZE).flatten(2).transpose(1, 2)


def compute_global_logits(queries: Tensor, prototypes: Tensor, temperature: Tensor) -> Tensor:
    """Return a [queries, classes]: negative squared distances divided by `temperature`."""
    return -(queries[:, None] - prototypes).square().sum(dim=2) / temperature


def compute_local_logits(queries: Tensor, maps: Tensor) -> Tensor:
    """Return b [queries, classes]: the sum over query cells of the top cosine to a class's cells.

    `queries` is [queries, cells, channels], and `maps` is [classes, cells, channels].
    """
    queries, maps = (functional.normalize(cells, dim=2) for cells in (queries, maps))
    return torch.einsum("qid,kjd->qkij", queries, maps).amax(dim=3).sum(dim=2)


def compute_energy(global_logits: Tensor, local_logits: Tensor) -> Tensor:
    """Return E = -logsumexp(a) - logsumexp(b) [queries], which is low for known images."""
    return -global_logits.logsumexp(dim=1) - local_logits.logsumexp(dim=1)


def compute_energy_loss(known_energies: Tensor, unknown_energies: Tensor) -> Tensor:
    """Return the sum of the two squared hinge losses."""
    known_loss = (known_energies + ENERGY_MARGIN).relu().square().mean()
    return known_loss + (ENERGY_MARGIN - unknown_energies).relu().square().mean()


class GEL(MetaLearner):
    name = "gel"
    trainer = "GEL"
    Settings = GELSettings
    score_rules = ("energy",)
    default_optimiser = replace(
        MetaLearner.default_optimiser, lr=0.001, sgd_nesterov=True, stepsize=(20,), gamma=0.5
    )
    patches = True

    def __init__(self, backbone: Backbone, problem: Problem, settings: GELSettings) -> None:
        super().__init__(backbone, problem, settings)
        dim = backbone.dim
        device = backbone.device
        self.attention = self.create_linear(dim, 3 * dim)
        self.attention.register_parameter("bias", None)
        self.output = self.create_linear(dim, dim)
        self.norm = nn.LayerNorm(dim, device=device)
        self.cells = nn.Sequential(
            self.create_linear(dim, dim // 2),
            nn.BatchNorm1d(dim // 2, device=device),
            nn.PReLU(device=device),
        )
        # The authors' fixed temperature is 64, for 640 channels.
        self.log_temperature = nn.Parameter(torch.tensor(math.log(dim / 10), device=device))

    def prepare_features(self, features: Tensor) -> Tensor:
        """Return [images, 1 + cells, dim]: the global feature, then that of each cell."""
        return self.standardize_features(
            torch.cat([features[:, :1], pool_patches(features[:, 1:])], dim=1)
        )

    def attend_prototypes(self, means: Tensor) -> Tensor:
        """Return the prototypes [classes, dim]: self-attention over the class `means`."""
        attended = functional.scaled_dot_product_attention(*self.attention(means).chunk(3, dim=1))
        return self.norm(means + self.output(attended))

    def logits(self, support: Tensor, labels: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the global and the local logits [queries, classes], from prepared features."""
        class_weights = functional.normalize(functional.one_hot(labels).T.to(support), p=1, dim=1)
        cells = torch.cat([support, queries])[:, 1:]  # one batch, for the batch norm
        cells = self.cells(cells.flatten(0, 1)).unflatten(0, cells.shape[:2])
        maps = torch.tensordot(class_weights, cells[: len(support)], dims=1)
        prototypes = self.attend_prototypes(class_weights @ support[:, 0])
        global_logits = compute_global_logits(queries[:, 0], prototypes, self.log_temperature.exp())
        return global_logits, compute_local_logits(cells[len(support) :], maps)

    def compute_episode_loss(self, episode: Episode) -> Tensor:
        support = episode.support[:WAY_COUNT].flatten(0, 1)
        queries = episode.queries.flatten(0, 1)
        support_labels = make_query_labels(episode.support.shape[1], support.device)[: len(support)]
        global_logits, local_logits = self.logits(support, support_labels, queries)
        labels = make_query_labels(episode.queries.shape[1], support.device)
        is_known = labels < WAY_COUNT
        energies = compute_energy(global_logits, local_logits)
        energy_loss = compute_energy_loss(energies[is_known], energies[~is_known])
        closed_loss = functional.cross_entropy(global_logits[is_known], labels[is_known])
        return closed_loss + self.settings.energy_weight * energy_loss

    def classifier(self) -> Classifier:
        support, labels = self.load_support()

        def classify_features(features: Tensor) -> Decision:
            queries = self.prepare_features(features)
            global_logits, local_logits = self.logits(support, labels, queries)
            energies = compute_energy(global_logits, local_logits)
            return Decision(global_logits, {"energy": -energies.double()})

        return classify_features
