; Triangle Tireworld, after Little and Thiebaux's description. Each drive may flatten the tyre,
; and a flat tyre can be changed only where a spare lies. The short way has no spares.
(define (domain triangle-tireworld)
  (:requirements :strips :typing :probabilistic-effects)
  (:types location)
  (:predicates
    (car-at ?place - location)
    (spare-at ?place - location)
    (road ?from ?to - location)
    (tyre-good))

  (:action drive
    :parameters (?from ?to - location)
    :precondition (and (car-at ?from) (road ?from ?to) (tyre-good))
    :effect (and (not (car-at ?from))
                 (car-at ?to)
                 (probabilistic 0.5 (not (tyre-good)))))

  (:action change-tyre
    :parameters (?place - location)
    :precondition (and (car-at ?place) (spare-at ?place))
    :effect (and (not (spare-at ?place)) (tyre-good))))
