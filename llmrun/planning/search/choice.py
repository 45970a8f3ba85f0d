"""Chooses a placement: first its context and sequences, without timings, and then the rest, by measured speeds."""

from dataclasses import dataclass, replace

from llmrun.planning.search.context_length import choose_context
from llmrun.planning.search.decode_balance import with_lighter_last_stage
from llmrun.planning.search.leftover_memory import with_more_sequences
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints
from llmrun.planning.search.placement_cost import Costs, Times
from llmrun.planning.search.setup_search import Aim, fastest_at, holds, with_largest_ubatch
from llmrun.planning.search.topology import Cluster

# The share of the time that a worker must save. It makes loads longer and failures likelier, and timings are rough.
_WORKER_PENALTY = 0.04
_MOST_TURN_SLOWDOWN = 1.03  # by workers that bring the first token sooner
_MOST_DECODE_SLOWDOWN = 1.15  # for one user, by workers that only other users gain from


def choose(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints) -> Placement | None:
    """Returns the placement to use, or None if nothing fits.

    Timings change neither its context, nor its sequences, nor that one fits.
    """
    fitting = choose_context(sizes, cluster, constraints)
    if not fitting:
        return None
    fitting = with_more_sequences(fitting, sizes, cluster, constraints) or fitting
    constraints = replace(constraints, sequences=fitting.setup.sequences)
    # With many devices or a shared memory the search isn't exhaustive, and speeds guide it, so it may find nothing.
    return _Choice(sizes, cluster, constraints, fitting.setup.context).placement() or fitting


@dataclass(frozen=True)
class _Choice:
    """Decides which workers are worth using, once the context and the sequences are known."""

    sizes: Sizes
    cluster: Cluster
    constraints: PlacementConstraints
    context: int

    def placement(self) -> Placement | None:
        has_workers = any(node.remote for node in self.cluster.others)
        placement = self._with_worthwhile_workers(Aim.COMPANY if has_workers else Aim.TURN)
        if not placement or not self._workers(placement):
            return placement
        if not self.constraints.stages:
            placement = self._fair_to_one_user(placement)
        placement = self._with_worthwhile_output(placement)
        if not self.constraints.stages:
            placement = with_lighter_last_stage(Costs(self.sizes, self.cluster, placement.setup), placement)
        if not self._workers(placement):
            return placement
        # Over workers the engine cuts pieces by the costs that it measures, and the ubatch only limits them.
        return with_largest_ubatch(self.sizes, self.cluster, self.constraints, placement)

    def _with_worthwhile_workers(self, aim: Aim) -> Placement | None:
        """Returns the fastest placement in which each worker is needed or earns its penalty.

        It earns it by saving that share of the whole time, or of the wait for the first token at next to no cost.
        """
        fastest = fastest_at(self.sizes, self.cluster, self.constraints, self.context, aim)
        if not fastest:
            return None
        if self.constraints.stages or not any(node.remote for node in self.cluster.others):
            return fastest.placement
        sparing = self._penalised(aim, fastest.total_s) or fastest.placement
        eager = self._penalised(Aim.SHORT_REPLY, self._times(fastest.placement).first_token_s)
        if eager and self._starts_sooner(eager, sparing):
            is_cheap = self._times(eager).total_s <= self._times(sparing).total_s * _MOST_TURN_SLOWDOWN
            return eager if is_cheap else sparing
        return sparing

    def _fair_to_one_user(self, placement: Placement) -> Placement:
        """Returns the placement, or one without the workers that cost one user much and gain that user nothing."""
        times = self._times(placement)
        alone = self._penalised(Aim.TURN, times.total_s)
        if not alone or self._workers(placement) <= self._workers(alone):
            return placement
        alone_times = self._times(alone)
        if times.total_s < alone_times.total_s or times.per_token_s <= alone_times.per_token_s * _MOST_DECODE_SLOWDOWN:
            return placement
        others = tuple(node for node in self.cluster.others if not node.remote or node.name in self._workers(alone))
        return (
            replace(self, cluster=replace(self.cluster, others=others))._with_worthwhile_workers(Aim.COMPANY) or alone
        )

    def _with_worthwhile_output(self, placement: Placement) -> Placement:
        """Takes the output layer off a worker where it slows one user clearly, and gains all users together little."""
        if placement.setup.output:
            return placement
        company_s = Costs(self.sizes, self.cluster, placement.setup).in_company_s(placement)
        for node in (*self.cluster.local_gpus, self.cluster.host):
            local = replace(placement, setup=replace(placement.setup, output=node.name))
            costs = Costs(self.sizes, self.cluster, local.setup)
            is_quicker = self._times(local).per_token_s * _MOST_TURN_SLOWDOWN < self._times(placement).per_token_s
            if is_quicker and holds(costs, local) and costs.in_company_s(local) * (1 - _WORKER_PENALTY) < company_s:
                return local
        return placement

    def _penalised(self, aim: Aim, whole_s: float) -> Placement | None:
        """Returns the fastest placement if each worker's device costs its share of this time."""
        workers = [replace(node, penalty_s=_WORKER_PENALTY * whole_s) for node in self.cluster.others if node.remote]
        found = fastest_at(self.sizes, self.cluster.with_nodes(*workers), self.constraints, self.context, aim)
        return found.placement if found else None

    def _starts_sooner(self, placement: Placement, other: Placement) -> bool:
        """Returns whether it has more workers than the other, and they earn their penalty by the first token."""
        added = len(self._workers(placement)) - len(self._workers(other))
        most_s = self._times(other).first_token_s * (1 - _WORKER_PENALTY) ** added
        return added > 0 and self._times(placement).first_token_s < most_s

    def _workers(self, placement: Placement) -> set[str]:
        return {name for name, _ in placement.stages if self.cluster.node(name).remote}

    def _times(self, placement: Placement) -> Times:
        return Costs(self.sizes, self.cluster, placement.setup).times(placement)
