// Divides the tiles of a persistent kernel among its workers, which are blocks or clusters of them.
//
// Workers take whole tiles, wave after wave. Where the last wave would leave many of them idle, its tiles can
// be cut along k (split-k), or those of the last two waves can be dealt out as equal ranges (stream-K). The
// worker that has the end of a tile finishes it, and stream_k_fixup.cuh brings it the partial sums of the
// others.
//
// A worker goes through its range backwards. So it writes its one partial sum before it waits for any, and it
// waits only for workers with lower numbers, which the GPU starts first. No worker needs a later one to be
// running.
#pragma once

#include <numeric>

#include "gemm/tile_scheduler.h"

namespace jaxsparse {

// The `tail_split` that asks for stream-K. Any other is the number of workers for each tile of the last wave.
constexpr int kStreamK = 0;

// The slices of k from `first` to `last`, of one tile.
struct Piece {
  static constexpr int kUnfinished = -1;

  int tile, first, last;
  int partials;  // how many other workers have summed the slices before `first`, or kUnfinished

  HOST_DEVICE bool empty() const { return first >= last; }
};

class Schedule {
 public:
  Schedule() = default;

  // The grid may have up to kMaxDimension tiles.
  Schedule(const Grid& grid, int slices, int workers, int tail_split)
      : slices_(slices), workers_(std::min<int64_t>(grid.count(), workers)), whole_tiles_(grid.count()) {
    if (tail_split == 1) return;
    const int size = team_size(grid.down(), workers), teams = workers / size, columns = whole_tiles_ / size;
    const int left = columns % teams,
              shared = tail_split == kStreamK && columns > teams ? left + teams : left;
    const int64_t total = int64_t{shared} * slices;
    if (left == 0 || total * teams > kMaxDimension) return;
    const int sharers = std::min<int64_t>({teams, total, tail_split == kStreamK ? teams : left * tail_split});
    team_ = Divisor(size), sharers_ = Divisor(sharers), total_ = Divisor(total), shared_ = shared;
    whole_waves_ = (columns - shared) / teams, whole_tiles_ = (columns - shared) * size;
    workers_ = (whole_waves_ > 0 ? teams : sharers) * size;
  }

  int workers() const { return workers_; }
  bool shares_tiles() const { return shared_ > 0; }

  // Whether every shared tile is cut at the same places, so that their workers read the same part of x
  // together.
  bool cuts_alike() const { return !shared_ || sharers_.value % shared_ == 0; }

  // The work of the busiest worker, in tiles.
  double waves() const {
    return shared_ ? whole_waves_ + double(shared_) / sharers_.value : ceil_div(whole_tiles_, workers_);
  }

  // About how many partial sums are written in all, and the most that one tile has.
  int partials() const {
    return shared_ ? (sharers_.value - std::gcd(shared_, sharers_.value)) * team_.value : 0;
  }
  int most_partials() const { return shared_ ? ceil_div(sharers_.value, shared_) - cuts_alike() : 0; }

  // The partial sums of a piece come from the workers that lie this far before its own, twice as far, and so
  // on.
  HOST_DEVICE int partner_distance() const { return team_.value; }

  // Returns what a worker does at each of its turns, from 0 on. The first empty piece ends its work.
  HOST_DEVICE Piece piece(int worker, int turn) const {
    const int tile = worker + turn * workers_, slices = slices_.value, team = worker / team_;
    if (tile < whole_tiles_) return {tile, 0, slices, 0};
    if (!shared_ || team >= sharers_.value) return {};
    const int low = start(team), high = start(team + 1),
              column = (high - 1) / slices_ - (turn - whole_waves_);
    const int origin = column * slices;
    if (origin + slices <= low) return {};
    const int first_team = ((origin + 1) * sharers_.value - 1) / total_;
    return {whole_tiles_ + column * team_.value + worker % team_, low - least(low, origin),
            least(high - origin, slices), high - origin < slices ? Piece::kUnfinished : team - first_team};
  }

 private:
  // Ranges go to teams of workers, and cover columns of tiles that differ only in their tokens. A team's
  // workers then read the same weights at the same time, and so only once from device memory. Few workers may
  // be left over.
  static int team_size(int down, int workers) {
    int size = std::min(down, workers);
    while (down % size || workers % size > workers / 32) --size;
    return size;
  }

  // Where a team's range starts, among the slices of all shared columns.
  HOST_DEVICE int start(int team) const { return team * total_.value / sharers_; }

  Divisor slices_;
  int workers_, whole_tiles_, whole_waves_ = 0;
  int shared_ = 0;  // columns
  Divisor team_{1}, sharers_{1},
      total_{1};  // the workers in a team, the teams with a range, and the slices in all
};

}  // namespace jaxsparse
