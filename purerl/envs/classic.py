"""Gymnasium's classic control tasks as tensor environments, in float32.

Each state is one [N, k] tensor. Fixed masses and lengths are folded into the equations' numbers
where that saves operations in the rollout kernel.
"""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from purerl.envs.tensor import TensorEnv

Step = tuple[Tensor, Tensor, Tensor]


def _box(low: list[float], high: list[float]) -> Box:
    return Box(np.array(low, np.float32), np.array(high, np.float32))


def _centred_box(*high: float) -> Box:
    return _box([-bound for bound in high], list(high))


def _wrap(angle: Tensor) -> Tensor:
    """The same angle in [-pi, pi]. Unlike a remainder, this leaves small angles unrounded."""
    return angle - math.tau * torch.round(angle / math.tau)


class CartPole(TensorEnv):
    """Balance a pole on a cart (Barto, Sutton and Anderson, 1983), by Euler steps.

    State: position, velocity, the pole's angle from upright, its spin.
    """

    max_episode_steps = 500
    reset_noise = 4
    track_limit = 2.4
    angle_limit = math.radians(12)

    def __init__(self) -> None:
        self.observation_space = _centred_box(
            2 * self.track_limit, math.inf, 2 * self.angle_limit, math.inf
        )
        self.action_space = Discrete(2)

    def reset(self, noise: Tensor) -> Tensor:
        return 0.1 * noise - 0.05

    def observe(self, state: Tensor) -> Tensor:
        return state

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        dt, gravity, force, total_mass, pole_mass, half_length = 0.02, 9.8, 10.0, 1.1, 0.1, 0.5
        lever = pole_mass * half_length / total_mass
        _, velocity, angle, spin = state.unbind(-1)
        sin, cos = angle.sin(), angle.cos()

        push = (2 * action.float() - 1) * (force / total_mass) + lever * spin * spin * sin
        spin_rate = (gravity * sin - cos * push) / (4 / 3 * half_length - lever * cos * cos)
        acceleration = push - lever * spin_rate * cos
        state = state + dt * torch.stack([velocity, acceleration, spin, spin_rate], -1)

        position, _, angle, _ = state.unbind(-1)
        fallen = (position.abs() > self.track_limit) | (angle.abs() > self.angle_limit)
        return state, torch.ones_like(position), fallen


class Pendulum(TensorEnv):
    """Swing up and hold a rod of unit mass and length, by semi-implicit Euler steps.

    State: the angle from upright, kept in [-pi, pi] so that it keeps its precision; the spin.
    """

    max_episode_steps = 200
    reset_noise = 2
    max_spin = 8.0
    max_torque = 2.0

    def __init__(self) -> None:
        self.observation_space = _centred_box(1, 1, self.max_spin)
        self.action_space = _centred_box(self.max_torque)

    def reset(self, noise: Tensor) -> Tensor:
        angle, spin = (2 * noise - 1).unbind(-1)
        return torch.stack([math.pi * angle, spin], -1)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), spin], -1)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        dt, gravity, inertia = 0.05, 10.0, 1 / 3
        angle, spin = state.unbind(-1)
        torque = action[..., 0].clamp(-self.max_torque, self.max_torque)
        cost = angle * angle + 0.1 * spin * spin + 0.001 * torque * torque

        spin = spin + dt / inertia * (gravity / 2 * angle.sin() + torque)
        spin = spin.clamp(-self.max_spin, self.max_spin)
        state = torch.stack([_wrap(angle + dt * spin), spin], -1)
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)


class Acrobot(TensorEnv):
    """Swing two links up with a motor at the elbow (Sutton, 1996), by Runge-Kutta steps.

    State: the shoulder's angle from hanging, the elbow's from straight, and their spins.
    """

    max_episode_steps = 500
    reset_noise = 4
    max_shoulder_spin = 4 * math.pi
    max_elbow_spin = 9 * math.pi

    def __init__(self) -> None:
        self.observation_space = _centred_box(
            1, 1, 1, 1, self.max_shoulder_spin, self.max_elbow_spin
        )
        self.action_space = Discrete(3)

    def reset(self, noise: Tensor) -> Tensor:
        return 0.2 * noise - 0.1

    def observe(self, state: Tensor) -> Tensor:
        shoulder, elbow, *spins = state.unbind(-1)
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], -1)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        dt = 0.2
        torque = action.float() - 1
        k1 = self._rates(state, torque)
        k2 = self._rates(state + dt / 2 * k1, torque)
        k3 = self._rates(state + dt / 2 * k2, torque)
        k4 = self._rates(state + dt * k3, torque)
        state = state + dt / 6 * (k1 + 2 * (k2 + k3) + k4)

        shoulder, elbow, shoulder_spin, elbow_spin = state.unbind(-1)
        shoulder, elbow = _wrap(shoulder), _wrap(elbow)
        shoulder_spin = shoulder_spin.clamp(-self.max_shoulder_spin, self.max_shoulder_spin)
        elbow_spin = elbow_spin.clamp(-self.max_elbow_spin, self.max_elbow_spin)
        raised = shoulder.cos() + (shoulder + elbow).cos() < -1
        state = torch.stack([shoulder, elbow, shoulder_spin, elbow_spin], -1)
        return state, raised.float() - 1, raised

    @staticmethod
    def _rates(state: Tensor, torque: Tensor) -> Tensor:
        """The state's derivative, for links of unit mass, length and inertia, balanced midway."""
        gravity = 9.8
        shoulder, elbow, shoulder_spin, elbow_spin = state.unbind(-1)
        cos, half_sin = elbow.cos(), 0.5 * elbow.sin()

        # The mass matrix is [[inertia, coupling], [coupling, elbow_inertia]].
        inertia, coupling, elbow_inertia = 3.5 + cos, 1.25 + 0.5 * cos, 1.25
        weight = 0.5 * gravity * (shoulder + elbow).sin()
        coriolis = half_sin * elbow_spin * (elbow_spin + 2 * shoulder_spin)
        on_shoulder = coriolis - 1.5 * gravity * shoulder.sin() - weight
        on_elbow = torque - half_sin * shoulder_spin * shoulder_spin - weight

        determinant = inertia * elbow_inertia - coupling * coupling
        shoulder_rate = (elbow_inertia * on_shoulder - coupling * on_elbow) / determinant
        elbow_rate = (inertia * on_elbow - coupling * on_shoulder) / determinant
        return torch.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate], -1)


class _Valley(TensorEnv):
    """A car too weak to drive straight up the hill (Moore, 1990). State: position, velocity."""

    reset_noise = 1
    left_wall = -1.2
    right_wall = 0.6
    max_speed = 0.07
    goal: float

    def __init__(self) -> None:
        self.observation_space = _box(
            [self.left_wall, -self.max_speed], [self.right_wall, self.max_speed]
        )

    def reset(self, noise: Tensor) -> Tensor:
        return torch.cat([0.2 * noise - 0.6, torch.zeros_like(noise)], -1)

    def observe(self, state: Tensor) -> Tensor:
        return state

    def _drive(self, state: Tensor, thrust: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and whether it has reached the goal."""
        position, velocity = state.unbind(-1)
        velocity = velocity + (thrust - 0.0025 * (3 * position).cos())
        velocity = velocity.clamp(-self.max_speed, self.max_speed)
        position = (position + velocity).clamp(self.left_wall, self.right_wall)
        velocity = torch.where(position <= self.left_wall, velocity.clamp(min=0), velocity)
        return torch.stack([position, velocity], -1), (position >= self.goal) & (velocity >= 0)


class MountainCar(_Valley):
    """Push left, coast or push right. Every step costs 1."""

    max_episode_steps = 200
    goal = 0.5

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Discrete(3)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        state, arrived = self._drive(state, 0.001 * (action.float() - 1))
        return state, torch.full_like(arrived, -1, dtype=torch.float32), arrived


class MountainCarContinuous(_Valley):
    """The goal pays 100, and the throttle costs a tenth of its square."""

    max_episode_steps = 999
    goal = 0.45

    def __init__(self) -> None:
        super().__init__()
        self.action_space = _centred_box(1)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        throttle = action[..., 0]
        state, arrived = self._drive(state, 0.0015 * throttle.clamp(-1, 1))
        # As in Gymnasium, the cost is that of the throttle asked for, before clipping.
        return state, 100 * arrived.float() - 0.1 * throttle * throttle, arrived


TWINS: dict[str, type[TensorEnv]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
}
"""The tensor environment that behaves as each Gymnasium id does with its default arguments."""
