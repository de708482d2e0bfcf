; Gripper: a robot with two hands carries balls from one room to another.
(define (domain gripper)
  (:requirements :strips :typing)
  (:types room ball hand)
  (:predicates
    (robot-in ?room - room)
    (ball-in ?ball - ball ?room - room)
    (empty ?hand - hand)
    (holds ?hand - hand ?ball - ball))

  (:action move
    :parameters (?from ?to - room)
    :precondition (robot-in ?from)
    :effect (and (not (robot-in ?from)) (robot-in ?to)))

  (:action pick
    :parameters (?ball - ball ?room - room ?hand - hand)
    :precondition (and (robot-in ?room) (ball-in ?ball ?room) (empty ?hand))
    :effect (and (not (ball-in ?ball ?room)) (not (empty ?hand)) (holds ?hand ?ball)))

  (:action drop
    :parameters (?ball - ball ?room - room ?hand - hand)
    :precondition (and (robot-in ?room) (holds ?hand ?ball))
    :effect (and (not (holds ?hand ?ball)) (ball-in ?ball ?room) (empty ?hand))))
