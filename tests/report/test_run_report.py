"""The norms and the confidence levels that the pages attach to their claims."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import ifsgen
from ifsgen.constructor import AffineSystem, resolve
from ifsgen.evaluation.rounding import format_contraction_constant
from ifsgen.report.affine import build_map_table
from ifsgen.report.run import write_run_report
from ifsgen.runtime.storage import RunDirectory

DRAGON_CONSTANT = 0.5**0.5
STRETCH = np.diag([30.0, 1.0])


@pytest.fixture(scope="module")
def stretched_dragon():
    return resolve("dragon").arrays.change_coordinates(STRETCH, np.zeros(2))


@pytest.fixture(scope="module")
def report(stretched_dragon, tmp_path_factory):
    """The assessment and the page text of an affine model whose maps are exactly those of the stretched dragon."""
    points = AffineSystem(*stretched_dragon).sample(500)
    model = ifsgen.fit(points, {"name": "affine", "experts": 2}, train={"steps": 0, "start": "random"})
    whitening = model.data.space.whitening
    latent_maps = stretched_dragon.change_coordinates(whitening.forward.T, -whitening.mean @ whitening.forward)
    model.system.experts.set_affine_maps(torch.tensor(latent_maps.linear), torch.tensor(latent_maps.offset))

    output_directory = tmp_path_factory.mktemp("report")
    assessment = ifsgen.write_report(model, output_directory)
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    return assessment, html.unescape(" ".join(page.split()))


def test_certified_constant_always_names_the_latent_norm(report):
    assessment, page = report
    constant = format_contraction_constant(assessment.bound.constant)
    sentences = [sentence for sentence in page.split(". ") if f"at most {constant}" in sentence]

    assert len(sentences) == 2  # One is in the verdict, and one is in the section on the certificate.
    assert all("under the whitened latent norm" in sentence for sentence in sentences)


def test_table_of_maps_states_their_constant_in_its_own_coordinates(stretched_dragon, report):
    assessment, page = report
    stated_constant = float(re.search(r"the maps have the Lipschitz bound ([\d.]+)", page)[1])
    gram = np.mean([matrix.T @ matrix for matrix in stretched_dragon.linear], axis=0)

    assert stated_constant == pytest.approx(np.linalg.norm(gram, 2) ** 0.5, rel=1e-3)
    assert stated_constant > 10
    assert DRAGON_CONSTANT <= assessment.bound.constant < 1


def test_each_separate_bound_in_the_tables_states_its_confidence_level(report):
    _, page = report
    labels = re.findall(r"<td>(Lower bound[^<]*|Upper bound for the model,[^<]*)</td>", page)

    assert len(labels) == 4
    assert all("95% confidence" in label for label in labels)


def test_bounds_on_unconfined_chains_claim_only_an_approximate_level(report):
    assessment, page = report
    *_, kernel_line, wasserstein_line = replace(assessment, bound=replace(assessment.bound, lower=0.01)).verdict()

    assert not assessment.bound.terms["remainder"]["proved"]
    assert "finite-sample" not in page
    assert "with approximately 95% confidence" in kernel_line
    assert re.search(r"the model's W2 is at least [\d.e-]+ with approximately 95% confidence", wasserstein_line)
    assert "Lower bound for the model, with approximately 95% confidence" in page


def render_without_plots(assessment, output_directory, maps=None):
    write_run_report(RunDirectory(output_directory), assessment, {}, [], title="", notes=[], settings="", maps=maps)
    return (output_directory / "report.html").read_text(encoding="utf-8")


def test_page_says_how_to_add_the_omitted_plots_of_rows(report, tmp_path):
    assert "report.show_data=true" in render_without_plots(report[0], tmp_path)


def test_table_of_maps_resolves_centimeters_in_utm_offsets(report, tmp_path):
    system = AffineSystem([0.5 * np.eye(2)], [[250_000.25, 2_000_000.75]])

    assert "250000.25\n2000000.75" in render_without_plots(report[0], tmp_path, build_map_table(system))
