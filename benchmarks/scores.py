"""Scores of samples that do not depend on the model under test. Each is an estimate."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn import functional as F

from ifsgen.evaluation.metrics.features import compute_frechet_distance
from ifsgen.evaluation.metrics.quality import compute_coverage
from ifsgen.neighbors import find_nearest_neighbors
from ifsgen.runtime.seeding import seed_default_generator

# A sample is a copy if its nearest training row is closer than the second nearest by these factors.
POINT_COPY_RATIO = 0.05
IMAGE_COPY_RATIO = 0.7

CLASSIFIER_STEPS = 1500
CLASSIFIER_BATCH_SIZE = 128
CLASSIFIER_LEARNING_RATE = 0.005
FEATURE_BATCH_SIZE = 500
# The features are this many principal components of the classifier's activations, scaled to this norm.
FEATURE_DIM = 128
FEATURE_NORM = 10
# The numbers of images for the Fréchet distance's reference, for precision and recall, and for counting copies.
REFERENCE_IMAGE_COUNT = 30_000
COVERAGE_IMAGE_COUNT = 4000
COPY_IMAGE_COUNT = 1000


class PointScorer:
    """Scores points by their nearest-neighbor distances.

    A *stray* sample is farther from the training points than 99% of the test points are. A *missed* test point is
    that far from every sample.
    """

    primary_score = "stray_plus_missed"

    def __init__(self, train: np.ndarray, test: np.ndarray) -> None:
        self.sample_count = len(train)
        self.train_tree = KDTree(np.unique(train, axis=0))
        self.test = test
        test_distances, _ = self.train_tree.query(test)
        self.radius = np.percentile(test_distances, 99)

    def score(self, samples: np.ndarray) -> dict[str, float]:
        sample_distances, _ = self.train_tree.query(samples, k=2)
        test_distances, _ = KDTree(samples).query(self.test)
        stray_fraction = np.mean(sample_distances[:, 0] > self.radius)
        missed_fraction = np.mean(test_distances > self.radius)
        return {
            self.primary_score: stray_fraction + missed_fraction,
            "stray": stray_fraction,
            "missed": missed_fraction,
            "copies": np.mean(sample_distances[:, 0] < POINT_COPY_RATIO * sample_distances[:, 1]),
        }


class ImageScorer:
    """Computes the Fréchet distance, precision and recall on the features of a small classifier of the same data."""

    primary_score = "frechet"
    sample_count = 10_000

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.train_pixels = _convert_images(images)
        with seed_default_generator(0, "classifier"):
            self.backbone = _train_backbone(self.train_pixels, torch.as_tensor(labels))
            reference_indices = torch.randperm(len(images))[:REFERENCE_IMAGE_COUNT]

        activations = self._compute_activations(self.train_pixels[reference_indices])
        self.activation_mean = activations.mean(0)
        self.principal_axes = torch.linalg.eigh(activations.T.cov()).eigenvectors[:, -FEATURE_DIM:]
        self.reference_features = self._project_activations(activations)

    def score(self, samples: np.ndarray) -> dict[str, float]:
        pixels = _convert_images(samples)
        features = self._project_activations(self._compute_activations(pixels))
        sample_subset = features[:COVERAGE_IMAGE_COUNT]
        reference_subset = self.reference_features[:COVERAGE_IMAGE_COUNT]
        distances, _ = find_nearest_neighbors(pixels[:COPY_IMAGE_COUNT].flatten(1), self.train_pixels.flatten(1), 2)
        return {
            "frechet": compute_frechet_distance(features, self.reference_features),
            "precision": compute_coverage(sample_subset, reference_subset),
            "recall": compute_coverage(reference_subset, sample_subset),
            "copies": float((distances[:, 0] < IMAGE_COPY_RATIO * distances[:, 1]).double().mean()),
        }

    @torch.no_grad()
    def _compute_activations(self, pixels: Tensor) -> Tensor:
        return torch.cat([self.backbone(batch) for batch in pixels.split(FEATURE_BATCH_SIZE)])

    def _project_activations(self, activations: Tensor) -> Tensor:
        return FEATURE_NORM * F.normalize((activations - self.activation_mean) @ self.principal_axes)


type Scorer = PointScorer | ImageScorer


def _convert_images(images: np.ndarray) -> Tensor:
    """Convert uint8 images of shape `(N, H, W, C)` to floats in [0, 1] of shape `(N, C, H, W)`."""
    return torch.tensor(images).movedim(3, 1) / 255


def _train_backbone(pixels: Tensor, labels: Tensor) -> nn.Module:
    """Train a classifier, and return its two convolutional layers."""
    backbone = nn.Sequential(
        nn.Conv2d(pixels.shape[1], 16, kernel_size=5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
    )
    activation_dim = backbone(pixels[:1]).numel()
    class_count = int(labels.max()) + 1
    classifier = nn.Sequential(backbone, nn.Linear(activation_dim, 64), nn.ReLU(), nn.Linear(64, class_count))

    optimizer = torch.optim.Adam(classifier.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, CLASSIFIER_LEARNING_RATE, CLASSIFIER_STEPS)
    for _ in range(CLASSIFIER_STEPS):
        indices = torch.randint(len(labels), (CLASSIFIER_BATCH_SIZE,))
        F.cross_entropy(classifier(pixels[indices]), labels[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return backbone
