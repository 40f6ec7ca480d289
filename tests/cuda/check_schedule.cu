// Checks the promises of gemm/stream_k.h on the host, for drawn grids and counts of workers.
#include <map>
#include <random>

#include "gemm/stream_k.h"
#include "support.cuh"

using namespace jaxsparse;

namespace {

struct Sizes {
  int matrices, m, n;
};

// Plays the workers one after the other, as a GPU with one multiprocessor would, and counts the broken
// promises.
unsigned count_faults(const Schedule& schedule, int tiles, int slices, int most_workers) {
  unsigned faults = schedule.workers() > most_workers;
  std::vector<int> finished(tiles);
  std::map<int, Piece> unread;  // partial sums, by the worker that wrote them
  int64_t most_slices = 0;
  for (int worker = 0; worker < schedule.workers(); ++worker) {
    bool has_waited = false;
    int64_t own_slices = 0;
    Piece piece;
    for (int turn = 0; !(piece = schedule.piece(worker, turn)).empty(); ++turn) {
      if (piece.tile < 0 || piece.tile >= tiles || piece.first < 0) return faults + 1;
      own_slices += piece.last - piece.first;
      if (piece.partials == Piece::kUnfinished) {
        faults += has_waited || !schedule.shares_tiles() || !unread.emplace(worker, piece).second;
        continue;
      }
      int first = piece.first;
      for (int partner = 1; partner <= piece.partials; ++partner, has_waited = true) {
        const auto partial = unread.extract(worker - partner * schedule.partner_distance());
        if (!partial || partial.mapped().tile != piece.tile || partial.mapped().last != first)
          return faults + 1;
        first = partial.mapped().first;
      }
      faults += first != 0 || piece.last != slices || piece.partials > schedule.most_partials();
      ++finished[piece.tile];
    }
    faults += own_slices == 0;
    most_slices = std::max(most_slices, own_slices);
  }
  faults += !unread.empty() || std::abs(most_slices - schedule.waves() * slices) >= 1;
  return faults + tiles - std::count(finished.begin(), finished.end(), 1);
}

}  // namespace

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  std::mt19937 random;
  const auto draw = [&](double most) {
    return int(std::pow(most + 1, random() * 0x1p-32));
  };  // log-uniformly
  for (int i = 0; i < 5000; ++i) {
    if (!tally.wants_next()) continue;
    const Sizes sizes = {draw(3), draw(40), draw(200)};
    const Grid grid(sizes, 1, 1);
    const int slices = draw(i % 8 ? 200 : kMaxDimension / 128), workers = i % 2 ? 132 : draw(150);
    for (const int tail_split : {1, 2, 3, 4, kStreamK}) {
      tally.record(count_faults({grid, slices, workers, tail_split}, grid.count(), slices, workers),
                   format("%d x %d x %d tiles of %d slices, %d workers, tail split %d", sizes.matrices,
                          sizes.m, sizes.n, slices, workers, tail_split));
    }
  }
  // A few tiles over one wave should cost about that few, and not a second wave.
  tally.record(Schedule(Grid(Sizes{1, 3, 56}, 1, 1), 32, 132, kStreamK).waves() != 56.0 / 44,
               "stream-K's balance");
  tally.report("schedules");
  return tally.status();
}
