/* A regroup: the ballots of host/bootstrap/ballot.c, in the rounds of host/comm/regroup.c.
 *
 * Ranks 0 to RANKS - 1 are the job's, and rank RANKS is a newcomer that INVITER brings. Each round
 * has two ballots. The first, in the old bootstrap, fixes the successor's ranks. The second, in the
 * successor, shows whether all of those have built it up. If not, they go round again.
 *
 * Up to LOSSES ranks are lost, at any step: the leader and the newcomer too. A lost rank has died,
 * or with SLEEPERS it may have been given up on while it still runs. A rank that has moved to a
 * successor is a lost rank of the bootstrap that it left. A set of ranks is a byte of bits. */
#ifndef RANKS
#define RANKS 3
#endif
#ifndef LOSSES
#define LOSSES 1
#endif
#ifndef INVITER
#define INVITER 0
#endif

#define NEWCOMER RANKS
#define SEATS (RANKS + 1)
#define ROUNDS (LOSSES + 2)
#define BALLOTS (2 * ROUNDS)
#define BIT(rank) (1 << (rank))
#define HAS(set, rank) (((set) & BIT(rank)) != 0)
#define AT(rank) (ballot * SEATS + (rank))

/* The mailboxes, by ballot and receiver. All results that reach one rank in one ballot are kept by
 * sender. */
byte votes[BALLOTS * SEATS], acts[BALLOTS * SEATS], results[BALLOTS * SEATS * SEATS];
byte answer; /* the newcomer's first roster */
bool inviter_is_done;

byte lost, losses;
byte bootstrap_of[SEATS]; /* 1 more for each successor */
byte known[SEATS];        /* the losses that each rank has acted on */

byte acted_on[BALLOTS], ended_in; /* as the first rank to get there saw it */

#define IS_GONE(rank) (HAS(lost, rank) || bootstrap_of[rank] > bootstrap_of[me])
bool all_act_on_one_result = true, all_end_in_one_round = true, all_living_are_in = true;

/* A rank that was given up on may stop at any step, as it does when it hears of that. */
inline maybe_die() {
    if
    :: true
    :: d_step { losses < LOSSES && !HAS(lost, me); losses++; lost = lost | BIT(me) }; goto out
    :: HAS(lost, me) -> goto out
    fi
}

/* A rank refuses the messages of one that it has given up on, which then gets no further. */
inline tell(to, mailbox, bits) {
    atomic {
        maybe_die();
        if
        :: !HAS(members, to) || IS_GONE(to)
#ifndef FAULT_HEEDS_A_LOST_RANK
        :: HAS(members, to) && !IS_GONE(to) && HAS(known[to], me) -> goto out
        :: HAS(members, to) && !IS_GONE(to) && !HAS(known[to], me) -> mailbox = mailbox | bits
#else
        :: HAS(members, to) && !IS_GONE(to) -> mailbox = mailbox | bits
#endif
        fi
    }
}

inline hear(from, has_come) {
    atomic {
        if
        :: !HAS(members, from) -> heard = false
        :: HAS(members, from) && (has_come) -> heard = true
        :: HAS(members, from) && !(has_come) && IS_GONE(from) ->
            heard = false;
            known[me] = known[me] | (lost & BIT(from))
#ifdef SLEEPERS
        :: HAS(members, from) && !(has_come) && !IS_GONE(from) && !HAS(lost, me) && losses < LOSSES ->
            losses++;
            lost = lost | BIT(from);
            known[me] = known[me] | BIT(from);
            heard = false
        :: HAS(lost, me) -> goto out
#endif
        fi
    }
}

inline lead() {
#ifdef FAULT_HEIR_GATHERS_ANEW
    result = 0;
#endif
    if
    :: result == 0 ->
        result = BIT(me);
        for (peer : me + 1 .. SEATS - 1) {
            hear(peer, HAS(votes[AT(me)], peer));
            if
            :: heard -> result = result | BIT(peer)
            :: !heard || HAS(lost, peer)
            fi
        }
    :: else
    fi;
    for (nth : 1 .. SEATS - 1 - me) {
        peer = me + nth;
#ifdef FAULT_ACTS_AT_ONCE
        tell(peer, acts[AT(peer)], BIT(me));
#endif
        tell(peer, results[AT(peer) * SEATS + me], result)
    }
    for (nth : 1 .. SEATS - 1 - me) {
#ifdef FAULT_SENDS_ACTS_UPWARDS
        peer = me + nth;
#else
        peer = SEATS - nth;
#endif
        tell(peer, acts[AT(peer)], BIT(me))
    }
}

inline follow() {
    tell(leader, votes[AT(leader)], BIT(me));
    hear(leader, results[AT(me) * SEATS + leader]);
    if
    :: heard ->
        result = results[AT(me) * SEATS + leader];
        hear(leader, HAS(acts[AT(me)], leader))
    :: else
    fi
}

/* Leaves those who have voted in `result`. */
inline hold_ballot() {
    d_step { result = 0; leader = 0; heard = false };
    do
    :: leader < me && !heard ->
        follow();
#ifdef FAULT_HAS_NO_HEIR
        heard || !HAS(members, leader);
#endif
        leader++
    :: leader == me && !heard -> lead(); break
    :: heard -> break
    od;
    atomic {
        if
        :: HAS(lost, me) -> goto out
        :: else
        fi;
        d_step {
            /* The same bytes for all states that differ only in what is over. */
            votes[AT(me)] = 0; acts[AT(me)] = 0;
            for (peer : 0 .. SEATS - 1) { results[AT(me) * SEATS + peer] = 0 };
            peer = 0; nth = 0; leader = 0; heard = false;
            all_act_on_one_result = acted_on[ballot] == 0 || acted_on[ballot] == result;
            assert(all_act_on_one_result);
            acted_on[ballot] = result
        }
    }
}

active [SEATS] proctype rank() {
    byte me = _pid, members = BIT(RANKS) - 1, ballot, result, leader, peer, nth;
    bool heard;
    if
    :: me == NEWCOMER ->
        atomic { inviter_is_done || HAS(lost, INVITER); members = answer };
        if
        :: members -> goto build_up
        :: else -> lost = lost | BIT(me); goto out /* its sockets close */
        fi
    :: else
    fi;

go_round:
    hold_ballot();
    atomic {
        members = result | (ballot == 0 && HAS(result, INVITER) -> BIT(NEWCOMER) : 0);
        if
        :: ballot == 0 && me == INVITER -> maybe_die(); answer = members; inviter_is_done = true
        :: else
        fi
    };

build_up:
    atomic { ballot = ballot / 2 * 2 + 1; bootstrap_of[me] = ballot / 2 + 1 };
    hold_ballot();
    if
#ifndef FAULT_ENDS_ON_WHAT_IT_SAW_ITSELF
    :: result != members -> ballot++; goto go_round
#else
    :: (members & lost) != 0 -> ballot++; goto go_round
#endif
    :: else
    fi;
    atomic {
        all_end_in_one_round = ended_in == 0 || ended_in == ballot;
        assert(all_end_in_one_round);
        ended_in = ballot;
        all_living_are_in = (members | lost | BIT(NEWCOMER)) == BIT(SEATS) - 1;
        assert(all_living_are_in)
    };
out:
    atomic { members = 0; result = 0; leader = 0; peer = 0; nth = 0; heard = false; ballot = 0 }
}
