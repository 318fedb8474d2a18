/*
 * The arrive-or-cancel protocol of rendezvous.h, endpoint.cc and backend.cc.
 *
 * Three ranks make three calls, so that a slot is reused. The second call lends
 * buffers to the peers; the others carry their data in the slot. A canceller
 * may abort at any moment, and any wait may time out or sleep for good.
 *
 * Checked: all ranks reach the same decision on each call; nobody reads a slot
 * that has been rewritten, or a buffer whose owner has returned; and nobody
 * sleeps forever. Each BREAK_ macro removes one safeguard.
 */

#define RANKS 3
#define CALLS 3
#define LENDS_BUFFERS (call == 2)

#ifdef BREAK_ONE_SLOT
#define SLOT(rank) (2 * (rank))
#else
#define SLOT(rank) (2 * (rank) + call % 2)
#endif

#define UNDECIDED 0
#define COMPLETE 1
#define OPEN 2
#define ABORTED 3

/* A slot's state word is `arrived` and `closed`; `posted` is its contents. */
byte arrived[2 * RANKS];
bool closed[2 * RANKS];
byte posted[2 * RANKS];
bool departed[RANKS];
bool aborted;
bool locked;

/* Notifiers: bit r is set while rank r is enlisted. */
byte asleep_for_arrivals;
byte asleep_for_departures;

/* For the checks alone. */
byte decision[CALLS + 1];
bool buffer_lent[RANKS];

inline Abort(i) {
  atomic { !locked -> locked = true };
  if
  :: aborted -> locked = false
  :: else ->
    aborted = true;
    do
    :: d_step { i < 2 * RANKS -> closed[i] = true; i++ }
    :: atomic { i == 2 * RANKS -> i = 0; locked = false; break }
    od;
#ifndef BREAK_NO_WAKE_ON_ABORT
    asleep_for_arrivals = 0
#endif
  fi
}

/* Reads one slot per step. */
inline CheckArrivals() {
  arrival = COMPLETE;
  do
  :: d_step {
      i < RANKS ->
      if
      :: arrived[SLOT(i)] == call -> i++
      :: arrived[SLOT(i)] != call && closed[SLOT(i)] ->
        arrival = ABORTED; i = RANKS
      :: else -> arrival = OPEN; i++
      fi
    }
  :: atomic { i == RANKS -> i = 0; break }
  od
}

inline Decide(outcome) {
  d_step {
    assert(decision[call] == UNDECIDED || decision[call] == outcome);
    decision[call] = outcome
  }
}

#define ALL_DEPARTED (departed[0] && departed[1] && departed[2])

active [RANKS] proctype Rank() {
  byte call = 1;
  byte arrival;
  byte i;

  do
  :: call > CALLS -> break
  :: else ->
    if
    :: aborted -> Decide(ABORTED); break
    :: else
    fi;
    d_step { posted[SLOT(_pid)] = call; buffer_lent[_pid] = LENDS_BUFFERS };
    d_step {
      if
#ifndef BREAK_ARRIVE_WHEN_CLOSED
      :: closed[SLOT(_pid)]
#endif
      :: else -> arrived[SLOT(_pid)] = call
      fi
    };

    CheckArrivals();
    if
    :: arrival == COMPLETE -> asleep_for_arrivals = 0
    :: else
    fi;
    do
    :: arrival != OPEN -> break
    :: arrival == OPEN ->
      asleep_for_arrivals = asleep_for_arrivals | 1 << _pid;
      CheckArrivals();
      if
      :: arrival == OPEN -> (asleep_for_arrivals & 1 << _pid) == 0
      :: else -> asleep_for_arrivals = asleep_for_arrivals & ~(1 << _pid)
      fi
    :: arrival == OPEN -> /* The timeout. */
      Abort(i);
#ifdef BREAK_LEAVE_ON_TIMEOUT
      arrival = ABORTED
#else
      CheckArrivals();
      assert(arrival != OPEN)
#endif
    od;

    Decide(arrival);
    if
    :: arrival == ABORTED -> buffer_lent[_pid] = false; break
    :: else
    fi;

    /* Moves the data. Once this holds, it has held since the rendezvous. */
    d_step {
      for (i : 0 .. RANKS - 1) {
        assert(posted[SLOT(i)] == call);
        assert(!LENDS_BUFFERS || buffer_lent[i])
      };
      i = 0
    };
#ifndef BREAK_NO_DEPARTURE
    if
    :: LENDS_BUFFERS ->
      departed[_pid] = true;
      if
      :: ALL_DEPARTED -> asleep_for_departures = 0
      :: else ->
        asleep_for_departures = asleep_for_departures | 1 << _pid;
        if
        :: ALL_DEPARTED
        :: else -> (asleep_for_departures & 1 << _pid) == 0
        fi
      fi
    :: else
    fi;
#endif
    d_step { buffer_lent[_pid] = false; arrival = UNDECIDED; call++ }
  od
}

active proctype Canceller() {
  byte i;
  if
  :: Abort(i)
  :: skip
  fi
}
