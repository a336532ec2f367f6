// How a warp trades values with the same warp of every other rank, by writing to their cards' memory.
//
// A *channel* joins one warp on each rank. In a *round*, each lane sends WIDTH x 16 bytes to its twin on every other
// rank, and receives as much from each. There are no fences. Instead every 8 bytes, which arrive whole,
// carry a stamp in their lowest bit. The bits that the stamps displace follow in one more word, the *seal*.
//
// Rounds alternate between two slots. A lane can only begin round n + 2 once it has round n + 1 from all its twins, who
// have then read round n. Every round fills its slot, so a word is of this round or of the last but one, and one bit
// tells which.
#pragma once

#include <common.cuh>
#include <link.cuh>

constexpr int MAX_RANKS = 8;

template <int WIDTH>
struct Slot {
  uint4 vectors[WIDTH][32];
  uint2 seals[32];  // The displaced bits, and the round
};

// No kernel writes this, so it may be read before `await_inputs`.
template <int WIDTH>
struct Mailboxes {
  Slot<WIDTH>* outboxes[MAX_RANKS];  // [channels, 2] on each rank's card
  Slot<WIDTH>* inboxes[MAX_RANKS];   // The same on this card, for each sender
  u32* rounds;                       // How many each channel has had. Graphs are replayed, so the host cannot count.
  int* silent_rank;                  // In host memory
  i64 own_rank;
  i64 timeout_ns;
  i64 is_trial;  // The results are only compared, and the process must outlive a link that does not work.
};

// The float32 sum of each value in a word over the ranks in order, rounded once: the bits of `add_up`.
template <int NUM_RANKS>
DEVICE u32 add_words(const uint4 (&terms)[NUM_RANKS][1], u32 uint4::* word, bool is_float32) {
  const u32 first = terms[0][0].*word;
  if (is_float32) {
    float sum = __uint_as_float(first);
    UNROLL for (int rank = 1; rank < NUM_RANKS; rank++) sum += __uint_as_float(terms[rank][0].*word);
    return __float_as_uint(sum);
  }
  float low = __uint_as_float(first << 16), high = __uint_as_float(first & 0xFFFF0000);
  UNROLL for (int rank = 1; rank < NUM_RANKS; rank++) {
    low += __uint_as_float(terms[rank][0].*word << 16);
    high += __uint_as_float(terms[rank][0].*word & 0xFFFF0000);
  }
  return to_bfloat16s(low, high);
}

template <int NUM_RANKS>
DEVICE uint4 add_in_rank_order(const uint4 (&terms)[NUM_RANKS][1], bool is_float32) {
  return {add_words(terms, &uint4::x, is_float32), add_words(terms, &uint4::y, is_float32),
          add_words(terms, &uint4::z, is_float32), add_words(terms, &uint4::w, is_float32)};
}

// All 32 lanes call every method. A kernel gives a channel to one warp, and all ranks run the same rounds on it.
template <int NUM_RANKS, int WIDTH>
struct Channel {
  const Mailboxes<WIDTH>& mailboxes;
  Slot<WIDTH>*outboxes[NUM_RANKS], *inboxes[NUM_RANKS];
  u32* counter;
  int own_rank;
  u32 round;
  bool has_given_up = false;
  const int lane = threadIdx.x % 32;

  DEVICE Channel(const Mailboxes<WIDTH>& mailboxes, int index) : mailboxes(mailboxes) {
    UNROLL for (int rank = 0; rank < NUM_RANKS; rank++) {
      outboxes[rank] = mailboxes.outboxes[rank] + 2 * index;
      inboxes[rank] = mailboxes.inboxes[rank] + 2 * index;
    }
    counter = mailboxes.rounds + index;
    own_rank = mailboxes.own_rank;
  }

  // After `await_inputs`, since an earlier kernel may have the channel until then.
  DEVICE void open() { round = *counter; }

  DEVICE void close() {
    __syncwarp();
    if (lane == 0) *counter = round;
  }

  // One round: values[r] goes to rank r, and is replaced by what came from there.
  DEVICE void trade(uint4 (&values)[NUM_RANKS][WIDTH]) {
    UNROLL for (int rank = 0; rank < NUM_RANKS; rank++) {
      if (rank != own_rank) send(rank, values[rank]);
    }
    uint2 seals[NUM_RANKS];
    await_all(values, seals);
    UNROLL for (int rank = 0; rank < NUM_RANKS; rank++) {
      if (rank == own_rank) continue;
      UNROLL for (int i = 0; i < WIDTH; i++) {
        values[rank][i].x = with_lowest_bit(values[rank][i].x, seals[rank].x >> 2 * i);
        values[rank][i].z = with_lowest_bit(values[rank][i].z, seals[rank].x >> 2 * i + 1);
      }
    }
    round++;
  }

  // One round, for a kernel that sums its own input.
  DEVICE uint4 sum_bfloat16s(uint4 own) {
    static_assert(WIDTH == 1);
    uint4 values[NUM_RANKS][1];
    UNROLL for (int rank = 0; rank < NUM_RANKS; rank++) values[rank][0] = own;
    trade(values);
    return add_in_rank_order(values, false);
  }

 private:
  static DEVICE u32 with_lowest_bit(u32 word, u32 bit) { return word & ~1u | bit & 1; }

  // Memory starts as zeros, which must not pass for the first two rounds.
  DEVICE u32 number() const { return round + 2; }
  DEVICE u32 stamp() const { return number() >> 1; }

  DEVICE void send(int rank, const uint4 (&values)[WIDTH]) const {
    Slot<WIDTH>& slot = outboxes[rank][round % 2];
    u32 displaced = 0;
    UNROLL for (int i = 0; i < WIDTH; i++) {
      const uint4 value = values[i];
      displaced |= (value.x & 1) << 2 * i | (value.z & 1) << 2 * i + 1;
      post(&slot.vectors[i][lane],
           {with_lowest_bit(value.x, stamp()), value.y, with_lowest_bit(value.z, stamp()), value.w});
    }
    post(&slot.seals[lane], {displaced, number()});
  }

  DEVICE uint2 fetch(int rank, uint4 (&values)[WIDTH]) const {
    const Slot<WIDTH>& slot = inboxes[rank][round % 2];
    UNROLL for (int i = 0; i < WIDTH; i++) values[i] = peek(&slot.vectors[i][lane]);
    return peek(&slot.seals[lane]);
  }

  DEVICE bool is_complete(const uint4 (&values)[WIDTH], uint2 seal) const {
    u32 stale = 0;
    UNROLL for (int i = 0; i < WIDTH; i++) stale |= values[i].x ^ stamp() | values[i].z ^ stamp();
    return seal.y == number() && stale % 2 == 0;
  }

  // Each try reads all inboxes at once, so the wait ends one read after the last rank's values have come.
  // Outside a trial, a rank that gives up must not go on, or it would pass wrong values to the others.
  DEVICE void await_all(uint4 (&values)[NUM_RANKS][WIDTH], uint2 (&seals)[NUM_RANKS]) {
    i64 began = 0;
    _Pragma("unroll 1") for (bool is_first_try = true;; is_first_try = false) {
      UNROLL for (int rank = 0; rank < NUM_RANKS; rank++) {
        if (rank != own_rank) seals[rank] = fetch(rank, values[rank]);
      }
      int late_rank = -1;
      UNROLL for (int rank = NUM_RANKS - 1; rank >= 0; rank--) {
        if (rank != own_rank && !is_complete(values[rank], seals[rank])) late_rank = rank;
      }
      if (late_rank < 0 || has_given_up) return;
      if (is_first_try) began = nanoseconds();
      if (nanoseconds() - began <= mailboxes.timeout_ns) continue;
      tell_host(mailboxes.silent_rank, late_rank);
      if (!mailboxes.is_trial) trap();
      has_given_up = true;
    }
  }
};
