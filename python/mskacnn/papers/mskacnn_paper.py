"""The MSKACNN paper's figures 11 to 15."""

from itertools import permutations

from mskacnn.papers import layout
from mskacnn.papers.datasets import Dataset, simulate_set_a
from mskacnn.papers.layout import Figure, Section, Table
from mskacnn.papers.trials import PAPER_NETWORKS, TITLES, Adaptation, Embedding, Study, Trial

type _Sets = dict[str, Dataset]


def build_section(study: Study) -> Section:
    rate_hz = study.corpus.choose_rate_hz([1, 3])
    training_a, test_a = simulate_set_a(study.budget.simulated_parts_per_class)
    set_b, set_c = (study.corpus.select_cwru([load_hp], rate_hz=rate_hz) for load_hp in (1, 3))
    sources = {"A": training_a, "B": set_b, "C": set_c}
    tests = sources | {"A": test_a}
    adapted = {TITLES[name]: study.plan_trials(name, training_a, test_a, adaptation="mixed") for name in PAPER_NETWORKS}
    unadapted = {TITLES[name]: study.plan_trials(name, training_a, test_a) for name in PAPER_NETWORKS}

    def plan_embedding(method: str, target: str, embedding: Embedding) -> list[Trial]:
        training, windows = study.plan_training(method, training_a, 0), study.budget.plotted_windows_per_class
        return [Trial(training, tests[target], windows, adaptation="mixed", embedding=embedding)]

    return Section(
        "The MSKACNN paper",
        "The paper's Set A is not public, so ours is simulated: a 6202 bearing at 1,500 rpm and 48,128 Hz. "
        f"Sets B and C are CWRU's {rate_hz // 1000} kHz files at 1 and 3 hp, and share their bearings. "
        "All four networks train with the paper's recipe. Its text gives no accuracy, only an order: "
        "MSKACNN, WDCNN, LSTM, DNN.",
        [
            Table(
                "set-a",
                "Set A (simulated), five classes",
                "Tested on simulated parts that training did not see.",
                {title: {"With AdaBN": adapted[title], "Without": unadapted[title]} for title in adapted},
            ),
            Figure(
                "Figure 11: confusion on Set A (simulated)",
                "Per cent of each true class, with AdaBN, over all repeats.",
                adapted,
                layout.plot_confusions,
            ),
            Figure(
                "Figure 12: learning on Set A (simulated)",
                "On the time kept back from the training parts, with one line for each repeat.",
                adapted,
                layout.plot_learning_curves,
            ),
            _build_transfers_table(study, sources, tests, "mixed"),
            _build_transfers_table(study, sources, tests, None),
            Figure(
                "Figure 14: t-SNE of each layer of MSKACNN on Set A (simulated)",
                "The first repeat, with AdaBN.",
                {TITLES["mskacnn"]: plan_embedding("mskacnn", "A", "every-layer")},
                layout.plot_layer_embeddings,
            ),
            Figure(
                "Figure 15: t-SNE of the last hidden layer, from Set A (simulated) to Set B",
                "The first repeat, with AdaBN.",
                {TITLES[name]: plan_embedding(name, "B", "last-layer") for name in PAPER_NETWORKS},
                layout.plot_method_embeddings,
            ),
        ],
    )


def _build_transfers_table(study: Study, sources: _Sets, tests: _Sets, adaptation: Adaptation | None) -> Table:
    preposition = "with" if adaptation else "without"
    return Table(
        f"transfers-{preposition}-adabn",
        f"Figure 13: transfers {preposition} AdaBN",
        "A is simulated. Ball mixing is left out where the model never learned it.",
        {
            TITLES[name]: {
                f"{source}→{target}": study.plan_trials(name, sources[source], tests[target], adaptation=adaptation)
                for source, target in permutations(sources, 2)
            }
            for name in PAPER_NETWORKS
        },
        with_mean=True,
    )
